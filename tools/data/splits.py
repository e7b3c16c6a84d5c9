"""Decides which media go into which split, and which rows they become."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from metaloom.datasets.caption_files.caption_file import Entry
from metaloom.datasets.captions.caption import WHOLE, Caption, Span
from metaloom.datasets.captions.keys import VIDEO_EXTENSIONS, KeyParts, join_keys
from metaloom.datasets.captions.reader import read_key_list
from metaloom.errors import InputError
from metaloom.tools.data.inventory import Inventory, row_keys


@dataclass(frozen=True)
class PlannedRow:
    key: str
    name: str
    """The media's path below the media folder."""
    span: Span
    split: str
    """Empty when the dataset is not split."""
    captions: list[Caption]


def listed_media(inventory: Inventory, key_list: Path) -> tuple[set[str], list[str]]:
    """The media that a key list names, by file name or by caption key, and the keys that name none."""
    keys = read_key_list(key_list)
    by_caption_key = {entry.key: [name] for name, entries in inventory.captioned.items() for entry in entries}
    join = join_keys(keys, [*inventory.captioned, *inventory.uncaptioned], by_caption_key)
    names = set(join.matches.values())
    if names.isdisjoint(inventory.captioned):
        raise InputError(
            f"Nothing to pack: no key in {key_list} names media with a caption. It has keys such as "
            f"{keys[:3]}, and the media are {list(inventory.captioned)[:3]}."
        )
    return names, [*join.unmatched, *join.ambiguous]


def only(inventory: Inventory, names: set[str], absent: list[str]) -> Inventory:
    """Keeps the listed media. Captions of other media were not asked for, so their absence is no news."""
    return replace(
        inventory,
        captioned={name: entries for name, entries in inventory.captioned.items() if name in names},
        uncaptioned=[name for name in inventory.uncaptioned if name in names],
        unmatched=absent,
    )


def drawn_media(inventory: Inventory, fraction: float, seed: int) -> set[str]:
    """Ranks media by a hash, so that adding files moves few of the others between splits."""
    splits = {entry.split for entries in inventory.captioned.values() for entry in entries}
    if len(splits) > 1:
        raise InputError("The caption file has its own splits. Choose the one to divide with --split.")
    keys = row_keys(list(inventory.captioned))
    if len(keys) < 2:
        raise InputError("--val-fraction needs at least two media to divide.")
    ranked = sorted(keys, key=lambda name: hashlib.sha256(f"{seed} {keys[name]}".encode()).digest())
    return set(ranked[: min(max(1, round(fraction * len(ranked))), len(ranked) - 1)])


def plan_rows(inventory: Inventory, held_out: set[str] | None) -> list[PlannedRow]:
    """One row per media and split, and for a video one per time span. The rows of a split are together."""
    keys = row_keys(list(inventory.captioned))
    by_split: dict[str, list[PlannedRow]] = defaultdict(list)
    for name, entries in inventory.captioned.items():
        groups: dict[tuple[str, Span], list[Caption]] = defaultdict(list)
        for entry in entries:
            split = _file_split(entry) if held_out is None else "val" if name in held_out else "train"
            groups[split, entry.caption.span if _has_times(name) else WHOLE].append(entry.caption)
        is_cut_up = len({span for _, span in groups}) > 1
        for (split, span), captions in groups.items():
            key = _span_key(keys[name], span) if is_cut_up else keys[name]
            by_split[split].append(PlannedRow(key, name, span, split, captions))
    if len(by_split) == 1:
        return [replace(row, split="") for rows in by_split.values() for row in rows]
    return [row for split in _in_usual_order(by_split) for row in by_split[split]]


def _file_split(entry: Entry) -> str:
    return re.sub(r"[^\w-]", "_", entry.split or "unassigned")[:40]  # it becomes part of file names


def _has_times(name: str) -> bool:
    return KeyParts.of(name).extension in VIDEO_EXTENSIONS | {"gif"}


def _span_key(key: str, span: Span) -> str:
    start, end = span
    return (
        key if span == WHOLE else f"{key}_{start or 0:.10g}_{'end' if end is None else format(end, '.10g')}"
    )


def _in_usual_order(splits: Iterable[str]) -> list[str]:
    return sorted(splits, key=lambda split: (split != "train", split == "test", split))
