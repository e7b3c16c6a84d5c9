"""Reads and decodes single rows the way training would, and tallies what they hold."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from metaloom.datasets.captions.caption import WHOLE, Span
from metaloom.datasets.media.images import plain_jpeg_shape
from metaloom.datasets.spreading import at_most
from metaloom.datasets.storage.dataset import TsvDataset
from metaloom.datasets.storage.tsv.shards import placed
from metaloom.errors import BadSampleError

_COMMON_SIZES = 5


@dataclass
class RowReport:
    media: int
    key: str | None = None
    caption_words: list[int] = field(default_factory=list)
    frames: int | None = None
    size: str | None = None
    errors: list[BadSampleError] = field(default_factory=list)


def check_row(dataset: TsvDataset, media: int, every_frame: bool) -> RowReport:
    """Decodes every frame that a caption can reach, or else only the last, which a cut damages first."""
    report = RowReport(media)
    shard, row = dataset.locate(media)
    spans: list[Span] = []
    try:
        report.key, captions = shard.row(row)
        report.caption_words = [len(caption.text.split()) for caption in captions] if shard.captions else []
        spans = list(dict.fromkeys(caption.span for caption in captions))
    except BadSampleError as error:
        report.errors.append(error)
    try:
        for span in (spans if every_frame else spans[:1]) or [WHOLE]:
            reel = dataset.reel(media, span)
            with placed(shard.visual, row):
                for frame in reel.take(range(len(reel)) if every_frame else [len(reel) - 1]):
                    # Decoding at an eighth of the size still reads every byte.
                    shape = plain_jpeg_shape(frame.picture) if isinstance(frame.picture, bytes) else None
                    decoded = frame.pixels(min_side=1)
                    height, width = shape or decoded.shape[:2]
                    report.size = f"{width}x{height}"
        report.frames = len(dataset.reel(media))
    except BadSampleError as error:
        if not any(str(error) == str(earlier) for earlier in report.errors):
            report.errors.append(error)
    return report


def sample_of_rows(dataset: TsvDataset, count: int) -> list[int]:
    """Evenly spaced media, and the last in use in as many shards, where files are cut short."""
    used = dataset.used_media()
    evenly = used[[0, *at_most(count, len(used))]]
    ends = dataset.shard_starts[1:]
    last = used[used.searchsorted([ends[shard] for shard in at_most(count, len(ends))]) - 1]
    return sorted({*evenly.tolist(), *last.tolist()})


@dataclass
class Tally:
    rows: int = 0
    frames: Counter[int] = field(default_factory=Counter)
    sizes: Counter[str] = field(default_factory=Counter)
    caption_words: Counter[int] = field(default_factory=Counter)

    def add(self, report: RowReport) -> None:
        self.rows += 1
        self.caption_words.update(report.caption_words)
        if report.frames and report.size:
            self.frames[report.frames] += 1
            self.sizes[report.size] += 1

    def summary(self) -> dict[str, Any]:
        return {
            "rows_checked": self.rows,
            "frames": _quantiles(self.frames),
            "common_sizes": dict(self.sizes.most_common(_COMMON_SIZES)),
            "caption_words": _quantiles(self.caption_words),
        }


def _quantiles(counts: Counter[int]) -> dict[str, int] | None:
    if not counts:
        return None
    seen, total = 0, counts.total()
    quantiles = {"min": min(counts)}
    for value in sorted(counts):
        seen += counts[value]
        for name, share in (("median", 0.5), ("p95", 0.95), ("max", 1)):
            if seen >= share * total:
                quantiles.setdefault(name, value)
    return quantiles
