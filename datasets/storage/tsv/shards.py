"""A shard is a visual TSV and the caption TSV with the same rows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from metaloom.datasets.captions.caption import EVERY, Caption, CaptionError, parse_cell
from metaloom.datasets.captions.keys import same_key
from metaloom.datasets.storage.dataset_yaml import DatasetYaml
from metaloom.datasets.storage.tsv.file import TsvFile, decode_key
from metaloom.datasets.storage.tsv.joined_captions import is_row_aligned, join_into_cache, pairings
from metaloom.errors import BadSampleError, InputError

_KEPT_EXAMPLES = 20
_REJOIN = "`metaloom data yaml` can join them by key"


@dataclass
class CaptionCensus:
    """What counting the captions came across."""

    empty_captions: int = 0
    uncaptioned_rows: int = 0
    damaged_rows: int = 0
    damage: list[str] = field(default_factory=list)
    """The messages of the first few damaged rows."""


@dataclass(frozen=True)
class Shard:
    visual: TsvFile
    captions: TsvFile | None
    join_report: Path | None = None
    """Set when the captions were joined by key."""

    def row(self, row: int, wanted: slice = EVERY) -> tuple[str, list[Caption]]:
        """The key and the captions. Without a caption file, each row has one empty caption."""
        with placed(self.visual, row):
            key = self.visual.key(row)
        if self.captions is None:
            return key, [Caption("")][wanted]
        with placed(self.captions, row):
            caption_key, captions = _parse_row(self.captions.row(row), wanted)
            if not same_key(key, caption_key):
                raise KeyMismatchError(
                    f"the key is '{caption_key[:200]}', but in {self.visual.path.name} it is '{key}'; "
                    + _REJOIN
                )
        return key, captions

    def count_captions(self, census: CaptionCensus) -> NDArray[np.int32]:
        """Captions per row; -1 where the row is damaged."""
        counts = np.ones(self.visual.rows, np.int32)
        if self.captions is None:
            return counts
        for row in range(self.captions.rows):
            try:
                _, captions = _parse_row(self.captions.row(row))
            except BadSampleError as error:
                counts[row] = -1
                census.damaged_rows += 1
                if len(census.damage) < _KEPT_EXAMPLES:
                    census.damage.append(_with_place(error, self.captions, row))
                continue
            counts[row] = len(captions)
            census.uncaptioned_rows += not captions
            census.empty_captions += sum(not caption.text for caption in captions)
        return counts


class KeyMismatchError(BadSampleError):
    """A caption row belongs to other media than the visual row beside it."""


@contextmanager
def placed(file: TsvFile, row: int) -> Iterator[None]:
    """Puts the file and the row in front of a BadSampleError's message."""
    try:
        yield
    except BadSampleError as error:
        error.args = (_with_place(error, file, row),)
        raise


def open_shards(description: DatasetYaml) -> list[Shard]:
    """Raises one InputError that lists everything wrong with the yaml and its shards."""
    problems = list(description.errors)
    visuals, shards = [], []
    for path in description.img:
        with collected(problems):
            visuals.append(TsvFile.open(path))
    if not description.caption:
        shards = [Shard(visual, None) for visual in visuals]
    elif visuals and len(visuals) == len(description.img):
        for group, sources in pairings(visuals, description.caption):
            with collected(problems):
                shards += _with_captions(group, sources, description)
    if problems:
        raise InputError(*problems)
    return shards


def _with_captions(
    visuals: Sequence[TsvFile], sources: Sequence[Path], description: DatasetYaml
) -> list[Shard]:
    if len(visuals) > 1 or len(sources) > 1 or not is_row_aligned(sources[0], visuals[0]):
        joined, report = join_into_cache(visuals, sources, description.split, description.columns)
        return [
            Shard(visual, TsvFile.open(path), report) for visual, path in zip(visuals, joined, strict=True)
        ]
    if description.split:
        raise InputError(f"{description.path}: {sources[0].name} has no splits. Remove 'split'.")
    visual, captions = visuals[0], TsvFile.open(sources[0])
    if visual.rows != captions.rows:
        raise InputError(
            f"{visual.path} has {visual.rows:,} rows, but {captions.path} has {captions.rows:,}. If one was "
            f"cut short, copy it again; otherwise {_REJOIN}."
        )
    return [Shard(visual, captions)]


def _parse_row(data: bytes, wanted: slice = EVERY) -> tuple[str, list[Caption]]:
    key, _, cell = data.partition(b"\t")
    try:
        return decode_key(key), parse_cell(cell.decode(), wanted)
    except UnicodeDecodeError as error:
        raise BadSampleError("the captions are not valid UTF-8. Save the file as UTF-8") from error
    except CaptionError as error:
        raise BadSampleError(str(error)) from error


def _with_place(error: BadSampleError, file: TsvFile, row: int) -> str:
    reason = str(error)
    return f"{file.path}, row {row}: {reason}{'' if reason.endswith('?') else '.'}"


@contextmanager
def collected(problems: list[str]) -> Iterator[None]:
    """Adds an InputError's problems to the list and goes on, so that one run reports them all."""
    try:
        yield
    except InputError as error:
        problems += error.problems
