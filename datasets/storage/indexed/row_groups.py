"""Keeps the media of Parquet row groups on the local disk, end to end, so that a row costs one small read."""

import os
import shutil
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from pathlib import Path

from metaloom.datasets.files.cache import cached
from metaloom.errors import InputError, RunError

_DEFAULT_GB = 20
_CHECKS_PER_FILLING = 64
_ATTEMPTS = 5
_MOST_REMEMBERED = 4096


class RowGroupCache:
    """Shared by the processes of a machine: one unpacks a group while the others wait."""

    def __init__(self) -> None:
        self._unchecked_bytes = 0
        self._folders: dict[Hashable, str] = {}
        """Working out a group's folder takes half as long as decoding an image."""

    def read(self, group: Hashable, media: Callable[[], Iterable[bytes]], start: int, end: int) -> bytes:
        """A range of what `media` gives, which is called only if the group is not here."""

        def unpack(folder: Path) -> None:
            with (folder / "media").open("wb") as file:
                file.writelines(media())
                self._make_room(folder.parent, file.tell())

        if (known := self._folders.get(group)) and (data := _read(known, start, end)) is not None:
            return data
        for _ in range(_ATTEMPTS):
            try:
                folder = cached("row-groups", [], group, unpack)
            except InputError as error:
                raise RunError(*error.problems) from error
            if (data := _read(str(folder), start, end)) is not None:
                if len(self._folders) >= _MOST_REMEMBERED:
                    self._folders.clear()
                self._folders[group] = str(folder)
                return data
            _drop(folder)
        raise RunError(f"{folder} is lost as soon as it is written. Raise METALOOM_PARQUET_CACHE_GB.")

    def _make_room(self, cache: Path, added: int) -> None:
        """Drops the groups that were used longest ago. Looks at first, and then now and again."""
        try:
            limit = float(os.environ.get("METALOOM_PARQUET_CACHE_GB") or _DEFAULT_GB) * 1e9
        except ValueError:
            raise InputError("METALOOM_PARQUET_CACHE_GB should be a number.") from None
        is_due = not 0 < self._unchecked_bytes < limit / _CHECKS_PER_FILLING - added
        self._unchecked_bytes = added + (0 if is_due else self._unchecked_bytes)
        entries = []
        for folder in cache.glob("[!.]*") if is_due else ():
            with suppress(OSError):  # a lock, or another process dropped it
                entries.append((folder.stat().st_mtime_ns, (folder / "media").stat().st_size, folder))
        for _, size, folder in sorted(entries, reverse=True):
            added += size
            if added > limit:
                _drop(folder)


def _read(folder: str, start: int, end: int) -> bytes | None:
    with suppress(OSError), open(f"{folder}/media", "rb", buffering=0) as file:  # noqa: PTH123 (quicker)
        with suppress(OSError):  # another user's
            os.utime(folder)
        if len(data := os.pread(file.fileno(), end - start, start)) == end - start:
            return data
    return None


def _drop(folder: Path) -> None:
    with suppress(OSError):
        shutil.rmtree(folder.rename(folder.with_name(f".{folder.name}.{os.getpid()}")))


ROW_GROUPS = RowGroupCache()
