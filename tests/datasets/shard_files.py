"""Writes the same samples as TSVs, tars and Parquet files, with the real libraries."""

import base64
import io
import json
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from tests.datasets.sample_files import cell, image_bytes, noise, write_rows


def flat_samples(count, first=0):
    """Sample n has the key kn, the grey level 10 n, the caption "n.0" and the metadata n and parity."""
    return [
        (f"k{n}", image_bytes(10 * n % 256), f"{n}.0", {"n": n, "parity": ["even", "odd"][n % 2]})
        for n in range(first, first + count)
    ]


def noisy_samples(count, first=0):
    """Their crops differ, so equal batches mean equal random draws."""
    samples = []
    for key, _, text, meta in flat_samples(count, first):
        Image.fromarray(noise(meta["n"], 40, 56)).save(file := io.BytesIO(), "JPEG")
        samples.append((key, file.getvalue(), f"a red square {text}", meta))
    return samples


def write_tar(path, members, kind=tarfile.PAX_FORMAT, mode="w"):
    """`members` are pairs of a name and bytes, text or JSON."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode, format=kind) as archive:
        for name, data in members:
            data = data if isinstance(data, bytes | str) else json.dumps(data)
            data = data if isinstance(data, bytes) else data.encode()
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return path


def write_webdataset(path, samples):
    members = (
        (f"{key}.{extension}", data)
        for key, *parts in samples
        for extension, data in zip(("jpg", "txt", "json"), parts, strict=True)
    )
    return write_tar(path, members)


def write_parquet(path, columns, features=None, **options):
    table = pa.table(columns)
    if features:
        table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, **options)
    return path


def write_parquet_samples(path, samples, row_group_size=4, **options):
    keys, images, texts, metas = zip(*samples, strict=True)
    columns = {"image": [{"bytes": image, "path": None} for image in images], "key": keys, "text": texts}
    columns |= {name: [meta[name] for meta in metas] for name in metas[0]}
    return write_parquet(path, columns, row_group_size=row_group_size, **options)


def write_tsvs(path, samples):
    """Returns the visual TSV and the caption TSV."""
    images = [(key, base64.b64encode(image).decode()) for key, image, _, _ in samples]
    texts = [(key, cell(text)) for key, _, text, _ in samples]
    return write_rows(path.with_suffix(".img.tsv"), images), write_rows(
        path.with_suffix(".caption.tsv"), texts
    )


WRITERS = {"webdataset": (write_webdataset, "tar"), "parquet": (write_parquet_samples, "parquet")}


def write_shards(folder, storage, *groups):
    """A shard for each group of samples. Returns the files by their yaml key."""
    if storage == "img":
        img, caption = zip(*(write_tsvs(folder / str(n), each) for n, each in enumerate(groups)), strict=True)
        return {"img": img, "caption": caption}
    write, ending = WRITERS[storage]
    return {storage: [write(folder / f"{n}.{ending}", each) for n, each in enumerate(groups)]}


def named(files, name=str):
    return {key: list(map(name, paths)) for key, paths in files.items()}
