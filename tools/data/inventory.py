"""Finds the media in a folder, gives each its captions, and decides its split and its rows."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from metaloom.datasets.captions.caption import WHOLE, Caption, Span
from metaloom.datasets.captions.join import CaptionJoin
from metaloom.datasets.captions.keys import MEDIA_EXTENSIONS, VIDEO_EXTENSIONS, KeyParts, join_keys
from metaloom.datasets.captions.reader import read_caption_files, read_key_list
from metaloom.datasets.captions.records import CaptionOptions, Entry, split_name
from metaloom.datasets.captions.sidecars import SIDECAR_SUFFIXES, read_sidecars
from metaloom.datasets.files.folders import by_folder
from metaloom.datasets.files.text import missing_file
from metaloom.datasets.media.readers import in_number_order, is_image_name
from metaloom.errors import InputError


@dataclass
class Inventory:
    """Media are named by their path below the media folder."""

    captioned: dict[str, list[Entry]]
    uncaptioned: list[str] = field(default_factory=list)
    unmatched: list[str] = field(default_factory=list)
    ambiguous: dict[str, str] = field(default_factory=dict)
    bad_records: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    has_captions: bool = True


@dataclass
class _Listing:
    files: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    image_folders: dict[str, list[str]] = field(default_factory=dict)
    """Each could be one clip or a collection of images. The captions decide."""


def take_inventory(
    folder: Path, captions: Path | None, options: CaptionOptions, split: str | None
) -> Inventory:
    if not folder.is_dir():
        raise InputError(
            f"{folder} is a file. Name the folder that holds it." if folder.exists() else missing_file(folder)
        )
    listing = _list(folder)
    if not listing.files:
        raise InputError(f"Nothing to pack: {folder} holds no images, videos or folders of frames.")
    names = [*listing.files, *listing.image_folders]
    if captions is None:
        file = read_sidecars(folder, listing.texts, options, names)
    elif captions.is_dir():
        file = read_sidecars(captions, _list(captions).texts, options)
        if not file.entries:
            raise InputError(f"{captions} is a folder with no .txt files. Name the caption file itself.")
    else:
        file = read_caption_files([captions], options)
    next(iter(file.only(split).entries), None)  # an unknown split is an error
    if captions is None and not file.entries:
        return Inventory(
            {name: [Entry(name, Caption(""))] for name in _units(listing, set())}, has_captions=False
        )

    with CaptionJoin(file, names, str(folder)) as join:
        matched = {name: entries for name, entries in zip(names, join.rows(), strict=True) if entries}
        unmatched, ambiguous = list(join.unmatched(split)), dict(join.ambiguous(split))
    chosen = {
        name: kept
        for name, entries in matched.items()
        if (kept := [entry for entry in entries if split is None or entry.split == split_name(split)])
    }
    captioned = {
        name: kept
        for name in in_number_order(chosen)
        if (
            kept := [
                each
                for each in chosen[name]
                if each.caption.text or each.caption.label or each.caption.options
            ]
        )
    }
    if not chosen:
        raise InputError(
            f"Nothing to pack: no key in the split '{split}' of {file.name} names media in {folder}."
        )
    if not captioned:
        raise InputError(f"Nothing to pack: every caption in {file.name} is empty. Try --caption-column.")
    in_other_splits = matched.keys() - chosen.keys()
    return Inventory(
        captioned=captioned,
        uncaptioned=[
            name
            for name in _units(listing, set(matched))
            if name not in captioned and name not in in_other_splits
        ],
        unmatched=unmatched,
        ambiguous=ambiguous,
        bad_records=list(file.left_out),
        warnings=list(file.warnings),
    )


def row_keys(names: list[str]) -> dict[str, str]:
    """Each media's key in the TSV: its name without the extension, unless another would share that."""
    stems = {name: KeyParts.of(name).stem for name in names}
    uses = Counter(stems.values())
    return {
        name: re.sub(r"[\x00-\x1f\ud800-\udfff]", "\ufffd", stem if uses[stem] == 1 else name).strip()
        for name, stem in stems.items()
    }


def _list(root: Path) -> _Listing:
    listing = _Listing()
    for prefix, names in by_folder(root):
        listing.files += [prefix + name for name in names if KeyParts.of(name).extension in MEDIA_EXTENSIONS]
        listing.texts += [prefix + name for name in names if name.lower().endswith(SIDECAR_SUFFIXES)]
        if prefix and (images := [prefix + name for name in names if is_image_name(name)]):
            listing.image_folders[prefix.rstrip("/")] = images
    return listing


def _units(listing: _Listing, matched: set[str]) -> list[str]:
    """The separate media. A folder is one clip if a caption names it, or else if its images are numbered."""
    clips = [
        folder
        for folder, images in listing.image_folders.items()
        if folder in matched or (matched.isdisjoint(images) and _are_numbered(images))
    ]
    frames = {image for folder in clips for image in listing.image_folders[folder]}
    return in_number_order([*clips, *(name for name in listing.files if name not in frames)])


def _are_numbered(images: list[str]) -> bool:
    return len(images) > 1 and len({re.sub(r"[0-9]+", "0", image) for image in images}) == 1


@dataclass(frozen=True)
class PlannedRow:
    key: str
    name: str
    """The media's path below the media folder."""
    span: Span
    split: str
    """Empty when the dataset is not split."""
    captions: list[Caption]


def listed_media(inventory: Inventory, key_list: Path, encoding: str | None) -> tuple[set[str], list[str]]:
    """The media that a key list names, by file name or by caption key, and the keys that name none."""
    keys = read_key_list(key_list, encoding)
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
