"""The storage formats, by the dataset yaml key that names their files. Each is imported on first use."""

from pkgutil import resolve_name

from metaloom.datasets.storage.storage import Storage

STORAGES = {
    "img": "metaloom.datasets.storage.tsv.shards:TsvStorage",
    "webdataset": "metaloom.datasets.storage.indexed.tar:TarStorage",
    "parquet": "metaloom.datasets.storage.indexed.parquet:ParquetStorage",
    "media_folder": "metaloom.datasets.storage.indexed.folder:FolderStorage",
}


def storage_class(key: str) -> type[Storage]:
    kind: type[Storage] = resolve_name(STORAGES[key])
    return kind
