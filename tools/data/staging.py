"""The hidden folder in which a pack is built, resumed after a kill, and from which it is moved into place."""

import json
import os
import re
import shutil
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from metaloom.datasets.files.atomic import open_atomic
from metaloom.errors import InputError

_OWN_FILES = (".journal", ".lock")


@dataclass(frozen=True)
class Outcome:
    """What became of one planned row: a place in a shard, or an error."""

    shard: str | None = None
    end: int = 0
    error: str | None = None


class Staging:
    """Rows are appended to shards, and a journal line follows each. Resuming cuts back to the last line."""

    def __init__(self, out: Path, plan_digest: str, shard_bytes: int) -> None:
        self.folder = out.with_name(f".{out.stem}.packing")
        self.record = out.with_name(f"{out.stem}.pack.json")
        """Lists a finished pack's files, so that a later one replaces these and no others."""
        self.outcomes: list[Outcome] = []
        self._out = out
        self._plan_digest = plan_digest
        self._shard_bytes = shard_bytes
        self._shards: dict[str, list[str]] = {}
        self._open_files = ExitStack()
        self._shard_file: BinaryIO | None = None

    def __enter__(self) -> "Staging":
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            self._open_files.enter_context(
                FileLock(self.folder / ".lock", blocking=False, fallback_to_soft=False)
            )
        except Timeout:
            raise InputError(
                f"Another pack is writing {self._out}. Wait for it, or choose another --out."
            ) from None
        except OSError:
            pass  # this file system has no locks
        self._journal = self._open_files.enter_context((self.folder / ".journal").open("a+b"))
        self._resume()
        return self

    def __exit__(self, *_: object) -> None:
        self._close_shard()
        if not self.outcomes:  # nothing to resume
            self.discard()
        self._open_files.close()

    def add_row(self, split: str, row: bytes) -> None:
        shards = self._shards.setdefault(split, [])
        if not shards or (self.folder / shards[-1]).stat().st_size + len(row) > self._shard_bytes:
            self._close_shard()
            shards.append(f"{dataset_name(self._out, split)}-{len(shards):05}.img.tsv")
        if self._shard_file is None:
            self._shard_file = (self.folder / shards[-1]).open("ab")
        self._shard_file.write(row)
        self._shard_file.flush()
        self._note(split, Outcome(shards[-1], self._shard_file.tell()))

    def add_error(self, split: str, error: str) -> None:
        self._note(split, Outcome(error=error))

    def refuse_to_replace(self, names: Iterable[str]) -> None:
        """Only files that an earlier pack of this name wrote may be overwritten."""
        ours = set(self._earlier_files())
        for name in names:
            if name not in ours and (path := self._out.with_name(name)).exists():
                raise InputError(
                    f"{path} exists and is not from an earlier pack to {self._out.name}. "
                    "Choose another --out, or remove it."
                )

    def publish(self, record: dict[str, Any], yamls: list[str]) -> None:
        """Old yamls go first and new ones come last, so that none ever describes files that are not whole."""
        self._close_shard()
        names = sorted(path.name for path in self._staged() if path.name not in yamls) + yamls
        self.refuse_to_replace(names)
        for name in names:
            with (self.folder / name).open("rb") as file:
                os.fsync(file.fileno())
        for name in reversed(self._earlier_files()):
            self._out.with_name(name).unlink(missing_ok=True)
        with open_atomic(self.record) as record_file:
            record_file.write(json.dumps({**record, "files": names}, indent=1).encode())
        for name in names:
            (self.folder / name).rename(self._out.with_name(name))
        self.discard()

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _earlier_files(self) -> list[str]:
        own_name = re.compile(re.escape(self._out.stem) + r"[.-][^/]+")
        try:
            return [
                name for name in json.loads(self.record.read_bytes())["files"] if own_name.fullmatch(name)
            ]
        except (OSError, ValueError, KeyError, TypeError):
            return []

    def _resume(self) -> None:
        self._journal.seek(0)
        header, *lines = self._journal.read().split(b"\n")
        kept: list[tuple[str, Outcome]] = []
        with suppress(ValueError, TypeError, OSError):
            for line in lines[:-1] if header == self._plan_digest.encode() else []:
                split, *fields = json.loads(line)
                outcome = Outcome(*fields)
                if outcome.shard and (self.folder / outcome.shard).stat().st_size < outcome.end:
                    break
                kept.append((split, outcome))
        ends = {outcome.shard: outcome.end for _, outcome in kept}
        for path in self.folder.iterdir():
            if path.name in ends:
                os.truncate(path, ends[path.name])
            elif path.name not in _OWN_FILES:
                path.unlink()
        self._journal.truncate(
            len(header) + 1 + sum(len(line) + 1 for line in lines[: len(kept)]) if kept else 0
        )
        if not kept:
            self._journal.write(self._plan_digest.encode() + b"\n")
        for split, outcome in kept:
            shards = self._shards.setdefault(split, [])
            if outcome.shard and shards[-1:] != [outcome.shard]:
                shards.append(outcome.shard)
            self.outcomes.append(outcome)

    def _note(self, split: str, outcome: Outcome) -> None:
        self._journal.write(json.dumps([split, *astuple(outcome)]).encode() + b"\n")
        self._journal.flush()
        self.outcomes.append(outcome)

    def _staged(self) -> list[Path]:
        return [path for path in self.folder.iterdir() if path.name not in _OWN_FILES]

    def _close_shard(self) -> None:
        if self._shard_file:
            self._shard_file.close()
            self._shard_file = None


def dataset_name(out: Path, split: str) -> str:
    return f"{out.stem}.{split}" if split else out.stem
