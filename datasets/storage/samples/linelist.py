"""Reads a linelist: the rows, or the (row, caption) pairs, that are a dataset's samples."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from metaloom.datasets.files.arrays import read_number_table
from metaloom.datasets.files.text import read_text
from metaloom.datasets.storage.dataset_yaml import DatasetYaml
from metaloom.errors import InputError

_Numbers = NDArray[np.int64]

# By (composite, is a caption_linelist), then by the number of columns.
_LAYOUTS: dict[tuple[bool, bool], dict[int, tuple[str, ...]]] = {
    (False, False): {1: ("row",), 2: ("row", "caption")},
    (False, True): {2: ("row", "caption"), 3: ("shard", "row", "caption")},
    (True, False): {1: ("row",), 2: ("shard", "row"), 3: ("shard", "row", "caption")},
    (True, True): {3: ("shard", "row", "caption")},
}


def read_linelist(
    description: DatasetYaml, shard_rows: Sequence[int], caption_counts: NDArray[np.int32]
) -> tuple[_Numbers, _Numbers | None]:
    """Media numbers, and caption indexes if the linelist has them. A negative count is a damaged row."""
    path = description.caption_linelist or description.linelist
    if path is None:
        return np.arange(len(caption_counts)), None
    table = read_number_table(path)
    if len(table) == 0:
        raise InputError(f"{path} is empty. Remove it from {description.path.name} to use every row.")
    layouts = _LAYOUTS[description.composite, description.caption_linelist is not None]
    if table.shape[1] not in layouts:
        expected = " or ".join(f"'{', '.join(names)}'" for names in layouts.values())
        raise InputError(f"{path} has {table.shape[1]} numbers per line, but each line should be {expected}.")
    columns = dict(zip(layouts[table.shape[1]], table.T, strict=True))
    media = columns["row"]
    if "shard" in columns:
        rows = np.array(shard_rows)
        _check_range(path, "shard", columns["shard"], np.array(len(rows)))
        _check_range(path, "row", media, rows[columns["shard"]])
        media = media + (np.cumsum(rows) - rows)[columns["shard"]]
    else:
        _check_range(path, "row", media, np.array(len(caption_counts)))
    if "caption" in columns:
        counts = caption_counts[media]
        _check_range(path, "caption", columns["caption"], np.where(counts < 0, 2**31 - 1, counts))
    return media, columns.get("caption")


def _check_range(path: Path, what: str, values: _Numbers, limits: NDArray[np.integer]) -> None:
    outside = np.flatnonzero((values < 0) | (values >= limits))
    if len(outside) == 0:
        return
    first = outside[0]
    lines = [number for number, line in enumerate(read_text(path).split("\n"), 1) if line.strip(' \t,;"')]
    others = f" {len(outside) - 1:,} more lines are out of range." if len(outside) > 1 else ""
    raise InputError(
        f"{path}, line {lines[first]}: there is no {what} {values[first]}, only "
        f"{np.broadcast_to(limits, values.shape)[first]:,} counted from 0.{others} "
        "Correct it, or write a new linelist with `metaloom data yaml`."
    )
