"""Opens the files that a dataset yaml names, and gives each its captions."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from metaloom.datasets.captions.caption import EVERY, Caption
from metaloom.datasets.storage.dataset_yaml import DatasetYaml
from metaloom.datasets.storage.registry import storage_class
from metaloom.datasets.storage.storage import CaptionCensus, Storage, placed
from metaloom.datasets.storage.tsv.caption_rows import CaptionRows, caption_rows_for
from metaloom.datasets.storage.tsv.joined_captions import pairings
from metaloom.errors import InputError


@dataclass(frozen=True)
class Shard:
    visual: Storage
    captions: CaptionRows | None = None
    """Those of the yaml's `caption`, which stand in for the storage's own."""

    @property
    def has_captions(self) -> bool:
        return self.captions is not None or self.visual.has_captions

    @property
    def stamp(self) -> Hashable:
        return self.visual.stamp, self.captions and self.captions.stamp

    def row(self, row: int, wanted: slice = EVERY) -> tuple[str, list[Caption]]:
        """The key and the captions. In a shard without any, each row has one empty caption."""
        with placed(self.visual, row):
            key = self.visual.key(row)
            if self.captions is None:
                return key, self.visual.captions(row)[wanted]
        return key, self.captions.of(row, key, self.visual.path.name, wanted)

    def count_captions(self, census: CaptionCensus) -> NDArray[np.int32]:
        """Captions per row; -1 where the row is damaged."""
        if not self.has_captions:
            return np.ones(self.visual.rows, np.int32)
        return (self.captions or self.visual).count_captions(census)

    def digest(self, budget: int) -> bytes:
        return self.visual.digest(budget) + (self.captions.digest() if self.captions else b"")


def open_shards(description: DatasetYaml) -> list[Shard]:
    """Raises one InputError that lists everything wrong with the yaml and its shards."""
    problems = list(description.errors)
    visuals, shards = [], []
    for path in description.files:
        with collected(problems):
            visuals.append(storage_class(description.storage).open(path, description))
    if not description.caption:
        shards = [Shard(visual) for visual in visuals]
    elif visuals and len(visuals) == len(description.files):
        for group, sources in pairings(visuals, description.caption):
            with collected(problems):
                shards += map(Shard, group, caption_rows_for(group, sources, description))
    if problems:
        raise InputError(*problems)
    return shards


@contextmanager
def collected(problems: list[str]) -> Iterator[None]:
    """Adds an InputError's problems to the list and goes on, so that one run reports them all."""
    try:
        yield
    except InputError as error:
        problems += error.problems
