# Tars, read where they lie. `metaloom data yaml --from` writes such a file, and its indexes.
webdataset: shards/{00000..00099}.tar   # or s3://corpus/shards/{00000..00099}.tar

# Optional. A filter on the fields of each sample's .json.
where: similarity >= 0.3 and language in [en, de]
