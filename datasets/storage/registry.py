"""The storage formats, by the dataset yaml key that names their files. Each is imported on first use."""

from pkgutil import resolve_name

from metaloom.datasets.storage.storage import Storage

STORAGES = {
    "img": "metaloom.datasets.storage.tsv.shards:TsvStorage",
}


def storage_class(key: str) -> type[Storage]:
    kind: type[Storage] = resolve_name(STORAGES[key])
    return kind
