"""Packs a folder of images, videos or frame folders, with their captions, into a TSV dataset."""

import hashlib
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import simplejpeg

from metaloom.datasets.captions.caption import Span
from metaloom.datasets.captions.records import CaptionOptions
from metaloom.datasets.files.cache import media_stamps
from metaloom.datasets.loader.processes import map_in_order
from metaloom.datasets.media.images import plain_jpeg_shape, resize, scaled_shape
from metaloom.datasets.media.readers import MAX_FRAMES, PACKED_FRAMES, Frame, FrameListReader, open_media
from metaloom.datasets.sampling import at_most
from metaloom.datasets.storage.dataset_yaml import DATASET_FORMAT
from metaloom.datasets.storage.tsv.joined_captions import write_caption_tsv
from metaloom.datasets.storage.tsv.line_index import MAX_ROW_BYTES, write_indexes
from metaloom.datasets.storage.tsv.rows import format_row
from metaloom.errors import BadSampleError, InputError, RunError
from metaloom.tools.data.dataset_writer import check_yaml_name, write_dataset
from metaloom.tools.data.inventory import (
    Inventory,
    PlannedRow,
    drawn_media,
    listed_media,
    only,
    plan_rows,
    take_inventory,
)
from metaloom.tools.data.staging import Staging, dataset_name
from metaloom.tools.terminal import say, warn, with_progress

_MAX_JPEG_SIDE = 65500
_FULL_COLOUR_BELOW = 128  # in smaller frames, halved colour resolution visibly blurs shapes


@dataclass(frozen=True)
class RowEncoder:
    frames: int
    size: int
    quality: int

    def row(self, key: str, path: Path, span: Span) -> bytes:
        """Raises BadSampleError unless every frame kept was decoded."""
        reader = open_media(path, self.frames, span)
        images: list[bytes] = []
        moments: list[float] = []
        for frame in reader.take(at_most(self.frames, len(reader))):
            images.append(images[-1] if moments[-1:] == [frame.moment] else self._jpeg(frame))
            moments.append(frame.moment)
        row = format_row(key, images, None if isinstance(reader, FrameListReader) else moments, span)
        if len(row) > MAX_ROW_BYTES:
            raise BadSampleError(
                f"its row is over the limit of {MAX_ROW_BYTES >> 20} MiB. Lower --frames or --size"
            )
        return row

    def _jpeg(self, frame: Frame) -> bytes:
        """Never enlarges, and keeps a JPEG that is small enough as it is."""
        pixels = frame.pixels(self.size)
        if isinstance(frame.picture, bytes):
            shape = plain_jpeg_shape(frame.picture)
            if shape and min(shape) <= self.size:
                return frame.picture
        if min(pixels.shape[:2]) > self.size:
            pixels = resize(pixels, *scaled_shape(pixels, self.size))
        if max(pixels.shape) > _MAX_JPEG_SIDE:
            raise BadSampleError(f"a side of {max(pixels.shape):,} pixels is more than JPEG can hold")
        subsampling = "444" if min(pixels.shape[:2]) < _FULL_COLOUR_BELOW else "420"
        return bytes(simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), self.quality, "RGB", subsampling))


@dataclass(frozen=True)
class Written:
    yaml: Path
    rows: int
    samples: int


@dataclass(frozen=True)
class PackReport:
    datasets: list[Written]
    """The whole dataset, and then one per split if there are several."""
    left_out: dict[str, list[str]]
    """Under `unreadable`, `captions_without_media`, `media_without_captions`, `ambiguous_keys` and
    `bad_records`."""
    resumed_rows: int


def pack(
    media: Path,
    captions: Path | None,
    out: Path,
    *,
    frames: int = PACKED_FRAMES,
    size: int = 256,
    keys: Path | None = None,
    split: str | None = None,
    val_keys: Path | None = None,
    val_fraction: float | None = None,
    seed: int = 0,
    key_column: str | None = None,
    caption_column: str | None = None,
    encoding: str | None = None,
    quality: int = 92,
    shard_mb: float = 2048,
    workers: int | None = None,
    quiet: bool = False,
) -> PackReport:
    """Writes `out`, which holds everything, and with several splits also `NAME.SPLIT.yaml` for each.

    Without `captions`, each media's caption is in a .txt file beside it. After a kill, the same call resumes.
    """
    _check_options(out, frames, size, quality, shard_mb, val_keys, val_fraction)
    inventory = take_inventory(media, captions, CaptionOptions(key_column, caption_column, encoding), split)
    inventory, held_out = _select(inventory, keys, val_keys, encoding)
    if val_fraction is not None:
        held_out = drawn_media(inventory, val_fraction, seed)
    rows = plan_rows(inventory, held_out)
    encoder = RowEncoder(frames, size, quality)
    try:
        with Staging(out, _plan_digest(media, rows, encoder, shard_mb), int(shard_mb * 2**20)) as staging:
            resumed_rows = len(staging.outcomes)
            staging.refuse_to_replace(_first_files(out, rows))
            if resumed_rows and not quiet:
                say(f"Resuming after {resumed_rows:,} of {len(rows):,} rows.")
            _encode(staging, rows, media, encoder, workers, quiet)
            left_out = _left_out(inventory, rows, staging)
            if len(left_out["unreadable"]) == len(rows):
                staging.discard()
                heading = f"Nothing to pack: none of the media in {media} can be read."
                raise RunError("\n".join([heading, *left_out["unreadable"][:10]]))
            datasets = _describe(staging, rows, out, inventory.has_captions)
            record = {"format": DATASET_FORMAT, **asdict(encoder), **left_out}
            staging.publish(record, [dataset.yaml.name for dataset in reversed(datasets)])
    except OSError as error:
        raise RunError(
            f"{out} cannot be written: {error}. Once that is put right, the same command resumes."
        ) from error
    report = PackReport(datasets, left_out, resumed_rows)
    if not quiet:
        _tell(report, rows, inventory, staging.record)
    return report


def _check_options(
    out: Path,
    frames: int,
    size: int,
    quality: int,
    shard_mb: float,
    val_keys: Path | None,
    fraction: float | None,
) -> None:
    check_yaml_name(out)
    rules = {
        f"--frames must be from 1 to {MAX_FRAMES}.": 1 <= frames <= MAX_FRAMES,
        "--size must be at least 1.": size >= 1,
        "--quality must be from 1 to 100.": 1 <= quality <= 100,
        "--shard-mb must be more than 0.": 0 < shard_mb < float("inf"),
        "--val-fraction must be between 0 and 1, such as 0.05.": fraction is None or 0 < fraction < 1,
        "Give --val-keys or --val-fraction, not both.": val_keys is None or fraction is None,
    }
    if broken := [rule for rule, holds in rules.items() if not holds]:
        raise InputError(*broken)


def _select(
    inventory: Inventory, keys: Path | None, val_keys: Path | None, encoding: str | None
) -> tuple[Inventory, set[str] | None]:
    held_out, absent = listed_media(inventory, val_keys, encoding) if val_keys else (None, [])
    if keys is None:
        inventory.unmatched = list(dict.fromkeys([*inventory.unmatched, *absent]))
        return inventory, held_out
    kept, also_absent = listed_media(inventory, keys, encoding)
    return only(inventory, kept | (held_out or set()), also_absent + absent), held_out


def _plan_digest(media: Path, rows: list[PlannedRow], encoder: RowEncoder, shard_mb: float) -> str:
    """Covers all that decides the visual shards. Captions are written last, so they may change in between."""
    digest = hashlib.sha256(repr((DATASET_FORMAT, encoder, shard_mb)).encode())
    for row in rows:
        digest.update(repr((row.key, row.span, row.split)).encode())
        with suppress(OSError):  # encoding will report it
            digest.update(repr(media_stamps(media / row.name)).encode())
    return digest.hexdigest()


def _first_files(out: Path, rows: list[PlannedRow]) -> list[str]:
    names = {dataset_name(out, row.split) for row in rows}
    return [out.name, *(name + ending for name in sorted(names) for ending in (out.suffix, "-00000.img.tsv"))]


def _encode(
    staging: Staging,
    rows: list[PlannedRow],
    media: Path,
    encoder: RowEncoder,
    workers: int | None,
    quiet: bool,
) -> None:
    def encode(row: PlannedRow) -> bytes | str:
        try:
            return encoder.row(row.key, media / row.name, row.span)
        except BadSampleError as error:
            return str(error)

    done = len(staging.outcomes)
    results = map_in_order(encode, rows[done:], workers)
    results = results if quiet else with_progress(results, "Packing", len(rows), done)
    for row, result in zip(rows[done:], results, strict=True):
        if isinstance(result, bytes):
            staging.add_row(row.split, result)
        else:
            staging.add_error(row.split, result)


def _describe(staging: Staging, rows: list[PlannedRow], out: Path, has_captions: bool) -> list[Written]:
    """Writes the indexes, captions, linelists and yamls beside the staged shards."""
    shards: dict[str, list[PlannedRow]] = defaultdict(list)
    for row, outcome in zip(rows, staging.outcomes, strict=True):
        if outcome.shard:
            shards[outcome.shard].append(row)
    caption_files = {
        shard: shard.removesuffix(".img.tsv") + ".caption.tsv" for shard in shards if has_captions
    }
    for shard in shards:
        write_indexes(staging.folder / shard)
    for shard, name in caption_files.items():
        write_caption_tsv(staging.folder / name, ((row.key, row.captions) for row in shards[shard]))
    datasets = []
    for split in dict.fromkeys(["", *(rows[0].split for rows in shards.values())]):
        members = [shard for shard in shards if split in ("", shards[shard][0].split)]
        counts = [[len(row.captions) for row in shards[shard]] for shard in members]
        name = dataset_name(out, split) + out.suffix
        write_dataset(
            staging.folder / name, members, [caption_files[m] for m in members if has_captions], counts
        )
        datasets.append(Written(out.with_name(name), sum(map(len, counts)), sum(map(sum, counts))))
    return datasets


def _left_out(inventory: Inventory, rows: list[PlannedRow], staging: Staging) -> dict[str, list[str]]:
    outcomes = zip(rows, staging.outcomes, strict=True)
    return {
        "unreadable": [f"{row.name}: {outcome.error}" for row, outcome in outcomes if outcome.error],
        "captions_without_media": inventory.unmatched,
        "media_without_captions": inventory.uncaptioned,
        "ambiguous_keys": [f"{key} {reason}" for key, reason in inventory.ambiguous.items()],
        "bad_records": inventory.bad_records,
    }


def _tell(report: PackReport, rows: list[PlannedRow], inventory: Inventory, record: Path) -> None:
    for kind, items in report.left_out.items():
        warn(f"left out, {kind.replace('_', ' ')}", items, str(record))
    warn("captions", inventory.warnings)
    untimed = (row.name for row in rows if any(caption.span != row.span for caption in row.captions))
    warn("caption times are not used, as these are images or folders of frames", list(untimed))
    splits_per_media = Counter(name for name, _ in {(row.name, row.split): None for row in rows})
    warn("media in more than one split", [name for name, count in splits_per_media.items() if count > 1])
    if not inventory.has_captions:
        say("warning: packed without captions. Give --captions, or put NAME.txt beside each media file.")
    for dataset in report.datasets:
        note = " (all splits together)" if len(report.datasets) > 1 and dataset is report.datasets[0] else ""
        say(f"Wrote {dataset.yaml}: {dataset.rows:,} media, {dataset.samples:,} samples{note}")
