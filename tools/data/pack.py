"""Packs a media folder, tars or Parquet files, with their captions, into a TSV dataset."""

import hashlib
import itertools
import shutil
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from metaloom.datasets.captions.caption import Caption
from metaloom.datasets.captions.records import CaptionOptions
from metaloom.datasets.loader.processes import map_in_order
from metaloom.datasets.media.readers import MAX_FRAMES, PACKED_FRAMES
from metaloom.datasets.storage.dataset_yaml import DATASET_FORMAT, DatasetYaml
from metaloom.datasets.storage.indexed.folder import FolderStorage
from metaloom.datasets.storage.indexed.tar import decompressed
from metaloom.datasets.storage.shards import Shard, open_shards, shard_warnings
from metaloom.datasets.storage.tsv.encoder import RowEncoder
from metaloom.datasets.storage.tsv.joined_captions import write_caption_tsv
from metaloom.datasets.storage.tsv.line_index import write_indexes
from metaloom.errors import BadSampleError, InputError, RunError, some_of
from metaloom.tools.data.dataset_writer import check_yaml_name, split_yaml, write_dataset
from metaloom.tools.data.pack_plan import PackPlan, PlannedRow
from metaloom.tools.data.sources import build_indexes, describe_sources
from metaloom.tools.data.staging import BusyError, Parts, Staging
from metaloom.tools.terminal import say, warn, with_progress

_Names = Path | str | Sequence[Path | str]


@dataclass(frozen=True)
class Written:
    yaml: Path
    rows: int
    samples: int


@dataclass(frozen=True)
class PackReport:
    datasets: list[Written]
    """The whole dataset, and then one per split if there are several. None while other parts are awaited."""
    left_out: dict[str, list[str]]
    resumed_rows: int


def pack(
    media: _Names,
    captions: _Names | None,
    out: Path,
    *,
    frames: int = PACKED_FRAMES,
    size: int = 256,
    keys: Path | None = None,
    split: str | None = None,
    val_keys: Path | None = None,
    val_fraction: float | None = None,
    seed: int = 0,
    options: CaptionOptions = CaptionOptions(),  # noqa: B008
    media_column: str | None = None,
    frame_folders: bool | None = None,
    quality: int = 92,
    shard_mb: float = 2048,
    part: str | None = None,
    workers: int | None = None,
    quiet: bool = False,
) -> PackReport:
    """Writes `out`, which holds everything, and with several splits also `NAME.SPLIT.yaml` for each.

    After a kill, the same call resumes. With `part`, the last of the parts to finish writes the dataset.
    """
    _check_options(out, frames, size, quality, shard_mb, val_keys, val_fraction)
    share = Parts.share(part) if part else None
    source, _ = describe_sources(
        out, _listed(media), _listed(captions or []), split, options, media_column, frame_folders
    )
    if source.storage == "img":
        raise InputError(f"{source.files[0]} is packed already. Describe it with `metaloom data yaml`.")
    encoder, unpacked = RowEncoder(frames, size, quality), out.with_name(f".{out.stem}.unpacked")
    try:
        shards = _open(source, unpacked, workers, quiet)
        plan = PackPlan(source, shards)
        plan.select(keys, val_keys)
        if val_fraction is not None:
            plan.draw(val_fraction, seed)
        digest = _digest(plan.survey(), shards, encoder, shard_mb)
        job = _Job(out, plan, encoder, Staging(out, digest, int(shard_mb * 2**20)), workers, quiet)
        report = job.in_parts(Parts(out, digest, share[1], job.total), share[0]) if share else job.alone()
    except OSError as error:
        raise RunError(
            f"{out} cannot be written: {error}. Once that is put right, the same command resumes."
        ) from error
    if report.datasets:
        shutil.rmtree(unpacked, ignore_errors=True)
        if not quiet:
            _tell(report, plan, shards, job.staging.record)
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


def _listed(names: _Names) -> list[str]:
    return [str(names)] if isinstance(names, Path | str) else list(map(str, names))


def _open(source: DatasetYaml, unpacked: Path, workers: int | None, quiet: bool) -> list[Shard]:
    if source.storage == "webdataset":
        files = map_in_order(lambda file: decompressed(file, unpacked), source.files, workers)
        source = replace(source, files=list(files))
    build_indexes(source, workers, quiet)
    return open_shards(source, keep_meta=True)


def _digest(plan: str, shards: Sequence[Shard], *settings: object) -> str:
    """Covers all that decides the visual shards. Captions are written last, so they may change in between."""
    stamps = [
        each.media_stamp if isinstance(each, FolderStorage) else list(each.pixel_stamps())
        for each in (shard.visual for shard in shards)
    ]
    return hashlib.sha256(repr((DATASET_FORMAT, plan, stamps, settings)).encode()).hexdigest()


@dataclass(frozen=True)
class _Job:
    out: Path
    plan: PackPlan
    encoder: RowEncoder
    staging: Staging
    workers: int | None
    quiet: bool

    @property
    def total(self) -> int:
        return self.plan.rows_per_split.total()

    def alone(self) -> PackReport:
        with self.staging:
            self._refuse_to_replace()
            resumed_rows = self._encode(self.staging, range(self.total))
            return self._publish(resumed_rows)

    def in_parts(self, parts: Parts, number: int) -> PackReport:
        """The parts' rows are copied into shards as one job would cut them, so the files are the same."""
        self._refuse_to_replace()
        with parts.staging(number) as own:
            resumed_rows = self._encode(own, parts.rows(number))
            own.mark_finished()
        with suppress(BusyError):  # another part finished at the same moment
            if not parts.awaited():
                with self.staging:
                    if not parts.awaited():
                        self._add(
                            self.staging,
                            itertools.islice(parts.results(), self.staging.count, None),
                            self.total,
                            "Joining",
                        )
                        report = self._publish(resumed_rows)
                        parts.discard()
                        return report
        if not self.quiet:
            awaited = (
                f" Still to come: {some_of(list(map(str, parts.awaited())))}." if parts.awaited() else ""
            )
            say(f"This part is packed. The last one to finish writes {self.out}.{awaited}")
        return PackReport([], {}, resumed_rows)

    def _refuse_to_replace(self) -> None:
        yamls = [split_yaml(self.out, split) for split in self.plan.splits]
        self.staging.refuse_to_replace(
            [self.out.name, *(name for each in yamls for name in (each.name, f"{each.stem}-00000.img.tsv"))]
        )

    def _encode(self, staging: Staging, share: range) -> int:
        """Returns how many of the rows were there already."""

        def encode(row: PlannedRow) -> tuple[str, bytes | str]:
            try:
                reader = row.media.source.reader(row.media.row, self.encoder.frames, row.span)
                return row.split, self.encoder.row(row.key, reader, row.span)
            except BadSampleError as error:
                return row.split, str(error)

        if (done := staging.count) and not self.quiet:
            say(f"Resuming after {done:,} of {len(share):,} rows.")
        rows = itertools.islice(self.plan.rows(), share.start + done, share.stop)
        self._add(staging, map_in_order(encode, rows, self.workers), len(share), "Packing")
        return done

    def _add(
        self, staging: Staging, results: Iterable[tuple[str, bytes | str]], total: int, what: str
    ) -> None:
        for split, result in results if self.quiet else with_progress(results, what, total, staging.count):
            staging.add(split, result)

    def _publish(self, resumed_rows: int) -> PackReport:
        datasets, left_out = self._describe(), self.plan.left_out
        if not datasets:
            self.staging.discard()
            raise RunError(
                "\n".join(["Nothing to pack: none of the media can be read.", *left_out["unreadable"][:10]])
            )
        record = {"format": DATASET_FORMAT, **asdict(self.encoder), **left_out}
        self.staging.publish(record, [dataset.yaml.name for dataset in reversed(datasets)])
        return PackReport(datasets, left_out, resumed_rows)

    def _describe(self) -> list[Written]:
        """Writes the indexes, captions, linelists and yamls beside the staged shards."""
        folder, has_captions = self.staging.folder, self.plan.has_captions
        counts: dict[tuple[str, str], array[int]] = {}

        def counted(
            shard: tuple[str, str], rows: Iterable[tuple[str, PlannedRow]]
        ) -> Iterator[tuple[str, list[Caption]]]:
            counts[shard] = array("i")
            for _, row in rows:
                counts[shard].append(len(row.captions))
                yield row.key, row.captions

        for (name, split), rows in itertools.groupby(
            self._stored_rows(), lambda each: (each[0], each[1].split)
        ):
            write_indexes(folder / name)
            if has_captions:
                write_caption_tsv(folder / _caption_name(name), counted((name, split), rows))
            else:
                counts[name, split] = array("i", (1 for _ in rows))
        datasets = []
        for split in dict.fromkeys(["", *(split for _, split in counts)] if counts else []):
            members = {name: each for (name, own_split), each in counts.items() if split in ("", own_split)}
            path, captions = split_yaml(self.out, split), list(map(_caption_name, members)) * has_captions
            write_dataset(folder / path.name, list(members), captions, list(members.values()))
            datasets.append(Written(path, sum(map(len, members.values())), sum(map(sum, members.values()))))
        return datasets

    def _stored_rows(self) -> Iterator[tuple[str, PlannedRow]]:
        """Each with its shard. The others are noted as unreadable."""
        for row, outcome in zip(self.plan.rows(), self.staging.outcomes(), strict=True):
            if outcome.shard:
                yield outcome.shard, row
            else:
                self.plan.left_out["unreadable"].append(f"{row.media.names[0]}: {outcome.error}")


def _caption_name(shard: str) -> str:
    return shard.removesuffix(".img.tsv") + ".caption.tsv"


def _tell(report: PackReport, plan: PackPlan, shards: Sequence[Shard], record: Path) -> None:
    for kind, items in report.left_out.items():
        warn(f"left out, {kind.replace('_', ' ')}", items, str(record))
    for warning in (*shard_warnings(shards, with_left_out=False), *plan.warnings):
        say(f"warning: {warning}")
    warn("media in more than one split", plan.in_several_splits)
    if not plan.has_captions:
        say("warning: packed without captions. Give --captions, or put NAME.txt beside each media file.")
    for dataset in report.datasets:
        note = " (all splits together)" if len(report.datasets) > 1 and dataset is report.datasets[0] else ""
        say(f"Wrote {dataset.yaml}: {dataset.rows:,} media, {dataset.samples:,} samples{note}")
