"""Gives each visual shard a caption TSV with the same rows, joining by key when the file named is not one."""

import codecs
import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from metaloom.datasets.captions.caption import Caption, format_cell, is_json_cell
from metaloom.datasets.captions.keys import join_keys, same_key
from metaloom.datasets.captions.reader import read_caption_files
from metaloom.datasets.captions.records import CaptionFile, Columns
from metaloom.datasets.files.atomic import open_atomic
from metaloom.datasets.files.cache import cached
from metaloom.datasets.storage.storage import Storage
from metaloom.datasets.storage.tsv.file import decode_key
from metaloom.datasets.storage.tsv.line_index import index_paths, write_indexes
from metaloom.errors import InputError


@dataclass
class JoinReport:
    unmatched: list[str] = field(default_factory=list)
    """Keys with captions but no media."""
    ambiguous: dict[str, str] = field(default_factory=dict)
    splits: list[str] = field(default_factory=list)
    """The splits that the matched captions came from."""


def is_row_aligned(caption: Path, visual: Storage) -> bool:
    """Whether `caption` is meant to be read row by row: it has an index, or starts as its shard does."""
    if caption.suffix.lower() != ".tsv":
        return False
    if any(index.is_file() for index in index_paths(caption)):
        return True
    try:
        with caption.open("rb") as file:
            head = file.read(2**20)
        codecs.getincrementaldecoder("utf-8")().decode(head)
    except (OSError, UnicodeDecodeError):
        return False
    line = head.partition(b"\n")[0].strip()
    key, _, cell = line.partition(b"\t")
    first_key = next(visual.keys(), None) or ""
    return b"\r" not in line and is_json_cell(decode_key(cell)) and same_key(decode_key(key), first_key)


def pairings(visuals: Sequence[Storage], captions: Sequence[Path]) -> list[tuple[list[Storage], list[Path]]]:
    """As many caption files as shards pair up in order. Any other number describe all the shards together."""
    if len(captions) == len(visuals):
        return [([visual], [caption]) for visual, caption in zip(visuals, captions, strict=True)]
    return [(list(visuals), list(captions))]


def join_into_cache(
    visuals: Sequence[Storage], sources: Sequence[Path], split: str | None, columns: Columns
) -> tuple[list[Path], Path]:
    """A caption TSV for each shard, and the JSON file that holds the JoinReport."""
    names = [f"{shard}.tsv" for shard in range(len(visuals))]

    def build(folder: Path) -> None:
        captions = read_caption_files(sources, columns).only(split)
        report = write_joined(visuals, captions, [folder / name for name in names])
        (folder / "report.json").write_text(json.dumps(asdict(report)))

    folder = cached("captions", sources, ([visual.stamp for visual in visuals], split, columns), build)
    return [folder / name for name in names], folder / "report.json"


def write_joined(visuals: Sequence[Storage], captions: CaptionFile, outputs: Sequence[Path]) -> JoinReport:
    shard_keys = [list(visual.keys()) for visual in visuals]
    _refuse_keys_in_two_shards(visuals, shard_keys, captions)
    media = [key for keys in shard_keys for key in keys if key]
    join = join_keys(captions.keys(), media, captions.aliases)
    if not join.matches:
        raise InputError(captions.nothing_matches(str(visuals[0].path), media, join.ambiguous))
    by_media: dict[str | None, list[Caption]] = {}
    splits = set()
    for entry in captions.entries:
        if entry.key in join.matches:
            by_media.setdefault(join.matches[entry.key], []).append(entry.caption)
            splits.add(entry.split)
    for keys, output in zip(shard_keys, outputs, strict=True):
        write_caption_tsv(output, ((key or "?", by_media.get(key, [])) for key in keys))
    return JoinReport(join.unmatched, join.ambiguous, sorted(filter(None, splits)))


def write_caption_tsv(path: Path, rows: Iterable[tuple[str, Sequence[Caption]]]) -> None:
    with open_atomic(path) as file:
        file.writelines(f"{key}\t{format_cell(captions)}\n".encode() for key, captions in rows)
    write_indexes(path)


def _refuse_keys_in_two_shards(
    visuals: Sequence[Storage], shard_keys: list[list[str | None]], captions: CaptionFile
) -> None:
    """Keys need only be unique within a shard, so one that recurs may name different media."""
    owners: dict[str, Storage] = {}
    for visual, keys in zip(visuals, shard_keys, strict=True):
        for key in filter(None, keys):
            if owners.setdefault(key, visual) is not visual:
                raise InputError(
                    f"The key '{key}' is in both {owners[key].path} and {visual.path}, so {captions.name} "
                    "cannot be joined to them by key. Give one caption file per shard, in the same order."
                )
