# Datasets of any formats as one, without their captions that are empty. Nothing is copied.
concat: [plain.yaml, webdataset.yaml]
where: caption != ''
