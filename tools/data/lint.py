"""Lints several datasets, finds the media that they share, and prints the findings."""

import itertools
import json
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from metaloom.datasets.captions.keys import KeyParts
from metaloom.datasets.media.images import resize
from metaloom.datasets.sampling import at_most
from metaloom.datasets.storage.dataset import MediaDataset
from metaloom.datasets.storage.lint import LintReport, Problem, lint
from metaloom.datasets.storage.tsv.file import MAX_KEY_BYTES, decode_key
from metaloom.errors import BadSampleError, printable, some_of
from metaloom.tools.terminal import with_progress

_PRINTED_PROBLEMS = 200


def lint_and_print(paths: Sequence[Path], quick: bool, workers: int | None, as_json: bool) -> bool:
    """Returns whether all are free of errors."""
    reports = {
        path: lint(path, quick, workers, lambda rows, total: with_progress(rows, "Decoding", total))
        for path in paths
    }
    for first, second in itertools.combinations([path for path in reports if reports[path].summary], 2):
        reports[second].problems += shared_media(first, second)
    for path, report in reports.items():
        if as_json:
            counts = {"errors": _count(report, "error"), "warnings": _count(report, "warning")}
            problems = [asdict(problem) for problem in report.problems]
            print(
                json.dumps({"dataset": str(path), **counts, "problems": problems, "summary": report.summary})
            )
        else:
            print(*map(printable, _lines(path, report)), sep="\n")
    return not any(_count(report, "error") for report in reports.values())


def _lines(path: Path, report: LintReport) -> Iterator[str]:
    for severity in ("error", "warning"):
        problems = [problem for problem in report.problems if problem.severity == severity]
        yield from (f"{severity}: {problem}" for problem in problems[:_PRINTED_PROBLEMS])
        if len(problems) > _PRINTED_PROBLEMS:
            yield f"{severity}: {len(problems) - _PRINTED_PROBLEMS:,} more, which --json lists."
    yield f"{path}: errors {_count(report, 'error'):,}, warnings {_count(report, 'warning'):,}"
    for name, value in (report.summary or {}).items():
        if value:
            yield f"  {name.replace('_', ' '):<15}{_value(value)}"


def _value(value: int | dict[str, Any]) -> str:
    if isinstance(value, int):
        return f"{value:,}"
    return ", ".join(f"{name}: {number:,}" for name, number in value.items())


def _count(report: LintReport, severity: str) -> int:
    return sum(problem.severity == severity for problem in report.problems)


_TAIL_BYTES = 256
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
    keys = [shard.visual.key(row) for shard, row in map(second.locate, sorted(shared))]
    return [
        Problem(
            "warning",
            f"{val} shares {len(keys):,} media with {train}: {some_of(keys, 20)}. Validation scores on them "
            "are too high if they were trained on. Remove them from one of the two.",
        )
    ]


def _marks(dataset: MediaDataset, media: int) -> list[Hashable]:
    """The key's last part, and the length and end of what follows the key."""
    shard, row = dataset.locate(media)
    try:
        key, tab, _ = shard.visual.head(row, MAX_KEY_BYTES).partition(b"\t")
        start, end = shard.visual.bounds(row)
        tail = shard.visual.read(max(start + len(key), end - _TAIL_BYTES), end)
    except BadSampleError:
        return []
    name = KeyParts.of(decode_key(key)).stem.rpartition("/")[2]
    return [name, (end - start - len(key), tail)] if tab else []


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
