"""Which (media, caption) pair each sample is. Built once into the cache and memory-mapped from there."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from metaloom.datasets.files.arrays import read_number_table
from metaloom.datasets.files.cache import cached
from metaloom.datasets.files.text import read_text
from metaloom.datasets.storage.dataset_yaml import DatasetYaml
from metaloom.datasets.storage.shards import Shard
from metaloom.datasets.storage.storage import CaptionCensus
from metaloom.errors import InputError

# Shards can hold terabytes, so the fingerprint samples them once they pass this many bytes in all.
_HASHED_VISUAL_BYTES = 2**26

_Numbers = NDArray[np.int64]

# By (composite, is a caption_linelist), then by the number of columns.
_LAYOUTS: dict[tuple[bool, bool], dict[int, tuple[str, ...]]] = {
    (False, False): {1: ("row",), 2: ("row", "caption")},
    (False, True): {2: ("row", "caption"), 3: ("shard", "row", "caption")},
    (True, False): {1: ("row",), 2: ("shard", "row"), 3: ("shard", "row", "caption")},
    (True, True): {3: ("shard", "row", "caption")},
}


@dataclass(frozen=True)
class SampleTable:
    """Pickles as a path. Each process maps the arrays on first use."""

    folder: Path

    def __reduce__(self) -> tuple[Any, ...]:
        return SampleTable, (self.folder,)

    @cached_property
    def pairs(self) -> NDArray[np.uint32]:
        """[samples, 2]: the media number and the caption's index in its row, in the dataset's order."""
        return self._load("pairs")

    @cached_property
    def grouped_pairs(self) -> NDArray[np.uint32]:
        """The same, with the captions of one media together."""
        return self._load("grouped") if (self.folder / "grouped.npy").exists() else self.pairs

    @cached_property
    def group_starts(self) -> NDArray[np.int64]:
        """[groups + 1]: where each media's pairs start. A row that a linelist repeats has several."""
        return self._load("starts")

    @cached_property
    def summary(self) -> dict[str, Any]:
        """`digest` of the content, and the fields of a CaptionCensus."""
        return dict(json.loads((self.folder / "summary.json").read_text()))

    def _load(self, name: str) -> NDArray[Any]:
        return np.asarray(np.load(self.folder / f"{name}.npy", mmap_mode="r"))


def open_sample_table(description: DatasetYaml, shards: Sequence[Shard]) -> SampleTable:
    linelist = description.caption_linelist or description.linelist
    settings = (
        [shard.stamp for shard in shards],
        description.composite,
        description.caption_linelist is None,
    )
    return SampleTable(
        cached(
            "samples",
            [linelist] if linelist else [],
            settings,
            lambda folder: _build(folder, description, shards),
        )
    )


def _build(folder: Path, description: DatasetYaml, shards: Sequence[Shard]) -> None:
    digest = hashlib.sha256()
    for shard in shards:
        digest.update(shard.digest(_HASHED_VISUAL_BYTES // len(shards)))
    census = CaptionCensus()
    counts = np.concatenate([shard.count_captions(census) for shard in shards])
    media, captions = read_linelist(description, [shard.visual.rows for shard in shards], counts)
    if captions is None:
        # A damaged row keeps one sample, so that it is reported when it is read instead of vanishing.
        sizes = np.abs(counts[media])
        media, sizes = media[sizes > 0], sizes[sizes > 0]
        starts = np.concatenate([[0], np.cumsum(sizes)])
        pairs = _pairs(np.repeat(media, sizes), np.arange(starts[-1]) - np.repeat(starts[:-1], sizes))
    else:
        pairs = _pairs(media, captions)
        starts = _save_groups(folder, pairs)
    if len(pairs) == 0:
        raise InputError(f"{description.path} has no samples: its TSVs, captions or linelist are empty.")
    np.save(folder / "pairs.npy", pairs)
    np.save(folder / "starts.npy", starts)
    digest.update(pairs.data)
    (folder / "summary.json").write_text(json.dumps({"digest": digest.hexdigest(), **vars(census)}))


def _pairs(media: NDArray[Any], captions: NDArray[Any]) -> NDArray[np.uint32]:
    return np.stack([media, captions], axis=1, dtype=np.uint32, casting="unsafe")


def _save_groups(folder: Path, pairs: NDArray[np.uint32]) -> NDArray[np.int64]:
    """Groups a linelist's pairs by media, in order of first appearance. Returns where the groups start."""
    media = pairs[:, 0]
    if np.any(media[1:] < media[:-1]):
        _, first_seen, group = np.unique(media, return_index=True, return_inverse=True)
        grouped = pairs[np.argsort(first_seen[group], kind="stable")]
        np.save(folder / "grouped.npy", grouped)
        media = grouped[:, 0]
    return np.concatenate([[0], np.flatnonzero(media[1:] != media[:-1]) + 1, [len(media)]])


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
