"""Finds the media that two datasets share."""

import bisect
import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from metaloom.datasets.captions.keys import KeyParts
from metaloom.datasets.media.images import resize
from metaloom.datasets.sampling import at_most
from metaloom.datasets.storage.dataset import MediaDataset
from metaloom.datasets.storage.lint import Problem
from metaloom.datasets.storage.shards import Shard
from metaloom.errors import BadSampleError, some_of

_THUMBNAIL_FRAMES = 8
_THUMBNAIL_SIDE = 8
_RECODING_NOISE = 16  # the most that resizing and JPEG move a thumbnail's pixel, out of 255
_CANDIDATES_PER_MARK = 4
_QUICK_ROWS = 4000
_QUICK_PICTURES = 8


def shared_media(train: Path, val: Path) -> list[Problem]:
    """A warning if `val` has media that `train` has too. Looks at every row of each."""
    first, second = MediaDataset(train), MediaDataset(val)
    shared = _shared(first, map(int, first.used_media()), second, second.used_media().tolist(), math.inf)
    return [Problem("warning", _warning(first, second, shared, ""))] if shared else []


def overlap_warning(train: MediaDataset, val: MediaDataset) -> str | None:
    """For the start of a run: it looks at a few thousand rows however many there are, so it can miss some."""
    rows, others = _some_media(train, _QUICK_ROWS), _some_media(val, _QUICK_ROWS // 2)
    pictures = min(train.affordable(_QUICK_PICTURES), val.affordable(_QUICK_PICTURES))
    if shared := _in_the_same_files(train, val, others) or _shared(train, rows, val, others, pictures):
        return _warning(train, val, shared, "at least ") + " `metaloom data lint` on both lists them all."
    return None


def _warning(train: MediaDataset, val: MediaDataset, shared: set[int], at_least: str) -> str:
    keys = [val.media_key(media) for media in sorted(shared)]
    return (
        f"{val.path} shares {at_least}{len(keys):,} media with {train.path}: {some_of(keys, 20)}. Validation "
        "scores on them are too high if they were trained on. Remove them from one of the two."
    )


def _some_media(dataset: MediaDataset, count: int) -> list[int]:
    used = dataset.table.used_media
    return [int(used[place]) for place in at_most(count, len(used))]


def _in_the_same_files(first: MediaDataset, second: MediaDataset, others: list[int]) -> set[int]:
    """Those of `others` that are rows which `first` uses too."""
    starts = dict(zip(map(_identity, first.shards), first.shard_starts, strict=False))
    start_of = functools.cache(lambda number: starts.get(_identity(second.shards[number])))
    used, shared = first.table.used_media, set()
    for other in others:
        number = bisect.bisect_right(second.shard_starts, other) - 1
        if (start := start_of(number)) is not None:
            media = start + other - second.shard_starts[number]
            if (place := bisect.bisect_left(used, media)) < len(used) and used[place] == media:
                shared.add(other)
    return shared


def _identity(shard: Shard) -> Hashable:
    """Equal where the same row number is the same media. A folder numbers its rows by their captions."""
    visual = shard.visual
    path = visual.path.resolve() if isinstance(visual.path, Path) else visual.path
    return path, visual.stamp if visual.reads_caption_files else None


def _shared(
    first: MediaDataset, rows: Iterable[int], second: MediaDataset, others: list[int], pictures: float
) -> set[int]:
    """Those of `others` that are among `rows`, found with at most `pictures` comparisons of each kind.

    Rows with the same name or the same bytes are candidates. Their pictures decide, because unrelated
    datasets often number their keys alike.
    """
    candidates: dict[Hashable, list[int]] = defaultdict(list)
    for other in others:
        for mark in _marks(second, other):
            candidates[mark].append(other)
    shared: set[int] = set()
    compared: Counter[type] = Counter()
    for media in rows:
        for mark in _marks(first, media):
            unknown = (other for other in candidates.get(mark, ()) if other not in shared)
            for other in list(itertools.islice(unknown, _CANDIDATES_PER_MARK)):
                compared[type(mark)] += 1
                if compared[type(mark)] <= pictures and _look_alike(first, media, second, other):
                    shared.add(other)
    return shared


def _marks(dataset: MediaDataset, media: int) -> list[Hashable]:
    """The key's last part, and the storage's mark of the bytes."""
    shard, row = dataset.locate(media)
    try:
        name = KeyParts.of(shard.visual.key(row)).stem.rpartition("/")[2]
        return [mark for mark in (name, shard.visual.mark(row)) if mark is not None]
    except BadSampleError:
        return []


def _look_alike(first: MediaDataset, media: int, second: MediaDataset, other: int) -> bool:
    (shard, row), (other_shard, other_row) = first.locate(media), second.locate(other)
    if row == other_row and _identity(shard) == _identity(other_shard):
        return True
    try:
        one, two = _thumbnails(first, media), _thumbnails(second, other)
    except BadSampleError:
        return False
    # One frame in common is enough, because two copies of a video may have kept different frames.
    return bool(np.abs(one[:, None] - two).max(axis=-1).min() <= _RECODING_NOISE)


def _thumbnails(dataset: MediaDataset, media: int) -> NDArray[np.int16]:
    """[frames, values]: a few whole frames, squashed to a few pixels."""
    reader = dataset.reader(media)
    frames = reader.take(at_most(_THUMBNAIL_FRAMES, len(reader)))
    side = _THUMBNAIL_SIDE
    return np.array([resize(frame.pixels(4 * side), side, side).ravel() for frame in frames], np.int16)
