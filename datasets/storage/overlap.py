"""Finds the media that two datasets share."""

from collections import defaultdict
from collections.abc import Hashable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from metaloom.datasets.captions.keys import KeyParts
from metaloom.datasets.media.images import resize
from metaloom.datasets.sampling import at_most
from metaloom.datasets.storage.dataset import MediaDataset
from metaloom.datasets.storage.lint import Problem
from metaloom.errors import BadSampleError, some_of

_THUMBNAIL_FRAMES = 8
_THUMBNAIL_SIDE = 8
_RECODING_NOISE = 16  # the most that resizing and JPEG move a thumbnail's pixel, out of 255
_CANDIDATES_PER_MARK = 4


def shared_media(train: Path, val: Path) -> list[Problem]:
    """A warning if `val` has media that `train` has too. Reads both ends of every row of each.

    Rows with the same name or the same bytes are candidates. Their pictures decide, because unrelated
    datasets often number their keys alike.
    """
    first, second = MediaDataset(train), MediaDataset(val)
    candidates: dict[Hashable, list[int]] = defaultdict(list)
    for media in second.used_media().tolist():
        for mark in _marks(second, media):
            candidates[mark].append(media)
    shared: set[int] = set()
    for media in map(int, first.used_media()):
        for mark in _marks(first, media):
            others = [other for other in candidates.get(mark, ()) if other not in shared]
            shared.update(
                other for other in others[:_CANDIDATES_PER_MARK] if _look_alike(first, media, second, other)
            )
    if not shared:
        return []
    keys = [second.media_key(media) for media in sorted(shared)]
    return [
        Problem(
            "warning",
            f"{val} shares {len(keys):,} media with {train}: {some_of(keys, 20)}. Validation scores on them "
            "are too high if they were trained on. Remove them from one of the two.",
        )
    ]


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
    if row == other_row and shard.visual.path.samefile(other_shard.visual.path):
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
