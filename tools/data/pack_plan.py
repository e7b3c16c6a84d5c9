"""Decides each media's split and its rows. The plan is read anew from the source's index, and never held."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from metaloom.datasets.captions.caption import WHOLE, Caption, Span
from metaloom.datasets.captions.keys import join_keys
from metaloom.datasets.captions.reader import read_key_list
from metaloom.datasets.captions.records import split_name
from metaloom.datasets.media.readers import FrameListReader
from metaloom.datasets.storage.dataset_yaml import DatasetYaml
from metaloom.datasets.storage.indexed.storage import IndexedStorage
from metaloom.datasets.storage.shards import Shard
from metaloom.datasets.storage.storage import CaptionCensus
from metaloom.errors import BadSampleError, InputError
from metaloom.tools.data.dataset_writer import in_usual_order, plain_split
from metaloom.tools.data.sources import FOLDER, splits_in_names

LEFT_OUT = ("unreadable", "captions_without_media", "media_without_captions", "ambiguous_keys", "bad_records")


class Media(NamedTuple):
    source: IndexedStorage
    row: int
    key: str
    names: list[str]
    """Its own, and then the other keys by which its captions name it."""
    captions: list[Caption]
    """With the split in their metadata. Media without any are left out."""


@dataclass(frozen=True)
class PlannedRow:
    key: str
    media: Media
    span: Span
    split: str
    """Empty when the dataset is not split."""
    captions: list[Caption]


class PackPlan:
    def __init__(self, description: DatasetYaml, shards: Sequence[Shard]) -> None:
        self.has_captions = any(shard.has_captions for shard in shards)
        self.left_out: dict[str, list[str]] = {kind: [] for kind in LEFT_OUT}
        self.warnings: list[str] = []
        self.rows_per_split: Counter[str] = Counter()
        self.in_several_splits: list[str] = []
        self._description, self._shards = description, shards
        self._kept: set[str] | None = None
        self._held_out: set[str] | None = None
        self._draw: tuple[int, int] | None = None
        """The seed, and the highest rank that is held out."""
        for source in (shard.visual for shard in shards if isinstance(shard.visual, IndexedStorage)):
            for kind, items in source.index.left_out().items():
                self.left_out.setdefault(re.sub(r"\W+", "_", kind), []).extend(items)

    def select(self, keys: Path | None, val_keys: Path | None) -> None:
        absent = self.left_out["captions_without_media"]
        if keys:
            absent.clear()  # captions of other media were not asked for, so their absence is no news
        kept, self._held_out = (self._listed(path, absent) if path else None for path in (keys, val_keys))
        self._kept = kept and kept | (self._held_out or set())
        absent[:] = dict.fromkeys(absent)

    def draw(self, fraction: float, seed: int) -> None:
        """Ranks media by a hash, so that adding files moves few of the others between splits."""
        splits = {caption.meta.get("split") for media in self._media() for caption in media.captions}
        if len(splits) > 1 and self._description.caption:
            raise InputError("The caption file has its own splits. Choose the one to divide with --split.")
        if len(splits) > 1:
            self.warnings.append("--val-fraction draws from all splits. Choose one with --split.")
        ranks = np.sort(
            np.fromiter((_rank(seed, each.key) for each in self._media() if each.captions), np.uint64)
        )
        if len(ranks) < 2:
            raise InputError("--val-fraction needs at least two media to divide.")
        self._draw = seed, int(ranks[min(max(1, round(fraction * len(ranks))), len(ranks) - 1) - 1])

    def survey(self) -> str:
        """Counts the rows and notes what is left out. Returns a digest of what decides the visual rows."""
        digest = hashlib.sha256()
        for media in self._media(self.left_out["bad_records"]):
            rows, name = self._rows_of(media), media.names[0]
            self.rows_per_split.update(row.split for row in rows)
            digest.update(repr([(name, row.key, row.span, row.split) for row in rows] or "").encode())
            if not rows:
                self.left_out["media_without_captions"].append(name)
            if len({row.split for row in rows}) > 1:
                self.in_several_splits.append(name)
        if not self.rows_per_split:
            split = f" in the split '{self._description.split}'" if self._description.split else ""
            raise InputError(f"Nothing to pack: {self._description.files[0]} has no captioned media{split}.")
        return digest.hexdigest()

    @property
    def splits(self) -> list[str]:
        """Only "" when the dataset is not split."""
        return in_usual_order(self.rows_per_split) if len(self.rows_per_split) > 1 else [""]

    def rows(self) -> Iterator[PlannedRow]:
        """Those of a split are together."""
        for split in self.splits:
            for media in self._media():
                yield from (
                    replace(row, split=split) for row in self._rows_of(media) if split in ("", row.split)
                )

    def _media(self, damaged: list[str] | None = None) -> Iterator[Media]:
        description = self._description
        is_by_name = description.storage != FOLDER and not description.caption
        wanted = split_name(description.split) if is_by_name else None
        for shard, named_split in zip(self._shards, splits_in_names(description.files), strict=True):
            source = shard.visual
            assert isinstance(source, IndexedStorage)
            counts = shard.count_captions(CaptionCensus()) if self.has_captions else np.ones(source.rows)
            for row, count in enumerate(counts):
                names = source.names(row)
                if self._kept is not None and names[0] not in self._kept:
                    continue
                try:
                    key, captions = shard.row_with_meta(row) if count else (names[0], [])
                except BadSampleError as error:
                    (damaged if damaged is not None else []).append(str(error))
                    continue
                if is_by_name and named_split:
                    captions = [replace(each, meta={"split": named_split, **each.meta}) for each in captions]
                chosen = [each for each in captions if wanted in (None, each.meta.get("split"))]
                if chosen or not captions:
                    yield Media(source, row, key, names, chosen)

    def _listed(self, key_list: Path, absent: list[str]) -> set[str]:
        """The media that a key list names, by their own name or by a caption's key. Adds to `absent`."""
        keys = read_key_list(key_list, self._description.options.encoding)
        is_captioned, aliases = dict[str, bool](), dict[str, list[str]]()
        for media in self._media():
            is_captioned[media.names[0]] = bool(media.captions)
            aliases |= dict.fromkeys(media.names[1:], media.names[:1])
        join = join_keys(keys, is_captioned, aliases)
        if not any(is_captioned[name] for name in join.matches.values()):
            raise InputError(
                f"Nothing to pack: no key in {key_list} names media with a caption. It has keys such as "
                f"{keys[:3]}, and the media are {list(is_captioned)[:3]}."
            )
        absent += [*join.unmatched, *join.ambiguous]
        return set(join.matches.values())

    def _rows_of(self, media: Media) -> list[PlannedRow]:
        """One for each split, and for a video one for each time span."""
        is_timed = any(caption.span != WHOLE for caption in media.captions) and _has_times(media)
        groups: dict[tuple[str, Span], list[Caption]] = defaultdict(list)
        for caption in media.captions:
            meta = {name: value for name, value in caption.meta.items() if name != "split"}
            groups[self._split_of(media, caption), caption.span if is_timed else WHOLE].append(
                replace(caption, meta=meta)
            )
        is_cut_up = len({span for _, span in groups}) > 1
        return [
            PlannedRow(_span_key(media.key, span) if is_cut_up else media.key, media, span, split, captions)
            for (split, span), captions in groups.items()
        ]

    def _split_of(self, media: Media, caption: Caption) -> str:
        if self._draw:
            return "val" if _rank(self._draw[0], media.key) <= self._draw[1] else "train"
        if self._held_out is not None:
            return "val" if media.names[0] in self._held_out else "train"
        return plain_split(str(caption.meta.get("split") or "unassigned"))


def _rank(seed: int, key: str) -> int:
    return int.from_bytes(hashlib.sha256(f"{seed} {key}".encode()).digest()[:8])


def _has_times(media: Media) -> bool:
    with suppress(BadSampleError):  # encoding will report it
        return not isinstance(media.source.reader(media.row, 1, WHOLE), FrameListReader)
    return True


def _span_key(key: str, span: Span) -> str:
    start, end = span
    return (
        key if span == WHOLE else f"{key}_{start or 0:.10g}_{'end' if end is None else format(end, '.10g')}"
    )
