"""Makes a dataset of TSVs that already exist, without changing them."""

import os
from collections.abc import Sequence
from pathlib import Path

from metaloom.datasets.captions.caption import WHOLE
from metaloom.datasets.captions.join import JoinReport
from metaloom.datasets.captions.keys import same_key
from metaloom.datasets.captions.reader import read_caption_files
from metaloom.datasets.captions.records import CaptionOptions
from metaloom.datasets.files.text import missing_file
from metaloom.datasets.files.yaml import read_yaml
from metaloom.datasets.sampling import at_most
from metaloom.datasets.storage.shards import Shard, collected
from metaloom.datasets.storage.storage import CaptionCensus, MissingMediaError, Storage, placed
from metaloom.datasets.storage.tsv.caption_rows import CaptionRows
from metaloom.datasets.storage.tsv.file import TsvFile
from metaloom.datasets.storage.tsv.joined_captions import is_row_aligned, pairings, write_joined
from metaloom.datasets.storage.tsv.line_index import add_missing_indexes
from metaloom.datasets.storage.tsv.shards import TsvStorage
from metaloom.errors import BadSampleError, InputError, RunError
from metaloom.tools.data.dataset_writer import check_yaml_name, write_dataset
from metaloom.tools.terminal import say, warn, with_progress

_ROWS_TRIED = 8


def describe_existing(
    img: Sequence[Path], caption: Sequence[Path], out: Path, split: str | None, options: CaptionOptions
) -> None:
    """Writes `out`, a linelist and any missing index. Captions that are not row-aligned are joined by key."""
    check_yaml_name(out)
    _refuse_to_replace_other_files(out)
    problems = [missing_file(path) for path in (*img, *caption) if not path.is_file()]
    visuals = []
    for path in with_progress([path for path in img if path.is_file()], "Indexing", len(img)):
        with collected(problems):
            visuals.append(_open_visual(path, out))
    if problems:
        raise InputError(*problems)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        shards, joins = _with_captions(visuals, caption, out, split, options)
        census = CaptionCensus()
        counts = [abs(shard.count_captions(census)).tolist() for shard in shards]
        if not any(map(any, counts)):
            raise InputError(f"There are no samples: no row of {img[0]} has a caption.")
        captions = [_name_from(out, shard.captions.file.path) for shard in shards if shard.captions]
        write_dataset(out, [_name_from(out, path) for path in img], captions, counts)
    except OSError as error:
        raise RunError(f"{out} cannot be written: {error}.") from error
    for warning in (warning for join in joins for warning in join.warnings):
        say(f"warning: {warning}")
    warn("damaged caption rows", census.damage)
    if census.uncaptioned_rows:
        say(f"warning: left out, media without captions: {census.uncaptioned_rows:,}")
    if len(splits := sorted({name for join in joins for name in join.splits})) > 1:
        say(f"warning: the dataset mixes the splits {', '.join(splits)}. Choose one with --split.")
    rows = sum(visual.rows for visual in visuals) - census.uncaptioned_rows
    say(f"Wrote {out}: {rows:,} media, {sum(map(sum, counts)):,} samples")


def _refuse_to_replace_other_files(out: Path) -> None:
    """Only what this command or `pack` wrote can be written again without loss."""
    if out.exists():
        earlier = read_yaml(out).data
        if not isinstance(earlier, dict) or not {"format", "img"} <= set(earlier):
            raise InputError(
                f"{out} exists and is not from metaloom data. Choose another --out, or remove it."
            )


def _open_visual(path: Path, out: Path) -> Storage:
    """Refuses a file in which none of a few rows is media, such as a caption TSV given by mistake."""
    file = TsvStorage(_open_with_both_indexes(path), out.parent.resolve())
    errors = []
    for row in at_most(_ROWS_TRIED, file.rows):
        try:
            with placed(file, row):
                file.reader(row, 1, WHOLE)
            return file
        except BadSampleError as error:
            errors.append(error)
    if errors and isinstance(errors[0], MissingMediaError):
        say(f"warning: {errors[0]}")
        return file
    raise InputError(str(errors[0]) if errors else f"{path} is empty.")


def _open_with_both_indexes(path: Path) -> TsvFile:
    file = TsvFile.open(path.absolute())
    add_missing_indexes(file.path, file.index)
    return file


def _with_captions(
    visuals: list[Storage], caption: Sequence[Path], out: Path, split: str | None, options: CaptionOptions
) -> tuple[list[Shard], list[JoinReport]]:
    if not caption:
        say("warning: no --caption, so every caption is empty.")
        return [Shard(visual) for visual in visuals], []
    shards: list[Shard] = []
    joins = []
    for group, sources in pairings(visuals, caption):
        is_plain = len(group) == len(sources) == 1 and not split and not options.encoding
        if is_plain and (aligned := _if_aligned(sources[0], group[0])):
            shards.append(Shard(group[0], CaptionRows(aligned)))
            continue
        outputs = [out.with_name(f"{out.stem}-{len(shards) + n:05}.joined.tsv") for n in range(len(group))]
        joins.append(write_joined(group, read_caption_files(sources, options).only(split), outputs))
        shards += [
            Shard(visual, CaptionRows(TsvFile.open(path)))
            for visual, path in zip(group, outputs, strict=True)
        ]
    return shards, joins


def _if_aligned(caption: Path, visual: Storage) -> TsvFile | None:
    if not is_row_aligned(caption, visual):
        return None
    file = _open_with_both_indexes(caption)
    keys = zip(file.keys(), visual.keys(), strict=False)
    is_aligned = file.rows == visual.rows and all(not (a and b) or same_key(a, b) for a, b in keys)
    return file if is_aligned else None


def _name_from(out: Path, path: Path) -> str:
    """Relative where the two are near each other, so that the folder can be moved as a whole."""
    folder, target = out.parent.resolve(), path.parent.resolve() / path.name
    relative = Path(os.path.relpath(target, folder))
    return str(relative if relative.parts.count("..") <= min(2, len(folder.parts) - 2) else target)
