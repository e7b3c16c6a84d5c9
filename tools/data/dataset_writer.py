"""Writes the yaml and the linelist that make a list of shards a dataset."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import yaml

from metaloom.datasets.files.atomic import open_atomic
from metaloom.datasets.storage.dataset_yaml import DATASET_FORMAT
from metaloom.errors import InputError


def check_yaml_name(out: Path) -> None:
    if out.suffix.lower() not in (".yaml", ".yml") or out.is_dir():
        raise InputError(f"--out should name the dataset's yaml file, such as data/train.yaml, not {out}.")


def linelist_path(out: Path) -> Path:
    """Not NAME.caption.linelist.tsv, which datasets from elsewhere already have beside their TSVs."""
    return out.with_name(f"{out.stem}.samples.tsv")


def write_dataset(
    out: Path, img: Sequence[str], caption: Sequence[str], caption_counts: Sequence[Iterable[int]]
) -> None:
    """`caption_counts` has each shard's captions per row. The yaml is written last."""
    composite = len(img) > 1
    description: dict[str, Any] = {"format": DATASET_FORMAT}
    if composite:
        description["composite"] = True
    description["img"] = list(img) if composite else img[0]
    if caption:
        description["caption"] = list(caption) if composite else caption[0]
        description["caption_linelist"] = linelist_path(out).name
        with open_atomic(linelist_path(out)) as file:
            for shard, counts in enumerate(caption_counts):
                prefix = f"{shard}\t" if composite else ""
                for row, count in enumerate(counts):
                    file.write("".join(f"{prefix}{row}\t{number}\n" for number in range(count)).encode())
    with open_atomic(out) as file:
        file.write(yaml.safe_dump(description, sort_keys=False, allow_unicode=True, width=4096).encode())
