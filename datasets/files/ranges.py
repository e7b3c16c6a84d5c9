"""Reads parts of files by position. A memory map would kill the process if its file were cut short."""

import functools
import io
import math
import os
import weakref
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from metaloom.datasets.files.arrays import open_array
from metaloom.datasets.files.cache import cached, file_stamp
from metaloom.datasets.files.remote import RemoteFile
from metaloom.errors import InputError, RunError

MAX_OPEN_FILES = 128
"""Per process, over all datasets."""
_CHUNK_ROWS = 2**16

File = Path | RemoteFile


@dataclass(frozen=True, eq=False)
class LocalFile:
    """A file as it was when it was opened. It pickles, and threads and forked workers can share it."""

    path: Path
    size: int
    version: int | None = None
    """The time of the last change. With None, any file of this size will do."""

    @classmethod
    def open(cls, path: Path, may_be_rewritten: bool = False) -> "LocalFile":
        try:
            status = path.stat()
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error.strerror}.") from error
        return cls(path, status.st_size, None if may_be_rewritten else status.st_mtime_ns)

    @property
    def stamp(self) -> Hashable:
        return file_stamp(self.path)

    def read(self, start: int, end: int) -> bytes:
        """Raises RunError."""
        try:
            held = _held_open(self)
            data = os.pread(held.descriptor, end - start, start)
            is_same = self.version is None or os.fstat(held.descriptor).st_mtime_ns == self.version
        except OSError as error:
            raise RunError(
                f"{self.path} cannot be read: {error.strerror}. Run the same command again once it can be."
            ) from error
        if len(data) < end - start or not (is_same and held.size == self.size):
            raise RunError(
                f"{self.path} has changed or was cut short since it was opened. Put it back, or delete it if "
                "it is an index, and run the same command again."
            )
        return data


class _HeldOpen:
    """Closed when the last reader lets go, so that leaving the cache never cuts a read short."""

    def __init__(self, file: LocalFile) -> None:
        self.descriptor = os.open(file.path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)
        self.size = os.fstat(self.descriptor).st_size


_held_open = functools.lru_cache(MAX_OPEN_FILES)(_HeldOpen)

RangedFile = LocalFile | RemoteFile


def ranged(file: File) -> RangedFile:
    return LocalFile.open(file) if isinstance(file, Path) else file


def on_disk(file: File) -> Path:
    return file if isinstance(file, Path) else file.local_copy()


class Window(io.RawIOBase):
    """A part of a file as a seekable file of its own. It reads whole blocks, and keeps the last few."""

    def __init__(self, file: RangedFile, start: int, size: int, block_bytes: int) -> None:
        self._size, self._block_bytes, self._position = size, block_bytes, 0

        def read(first: int, end: int) -> bytes:
            return file.read(start + first, start + min(end, size))

        self._read = read
        self._block = functools.lru_cache(4)(lambda first: read(first, first + block_bytes))

    def read(self, size: int | None = -1) -> bytes:
        start = self._position
        end = self._size if size is None or size < 0 else min(start + size, self._size)
        if end <= start:
            return b""
        self._position = end
        if end - start > self._block_bytes:
            return self._read(start, end)
        blocks = range(start - start % self._block_bytes, end, self._block_bytes)
        return b"".join(self._block(first)[max(0, start - first) : end - first] for first in blocks)

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, (0, self._position, self._size)[whence] + offset)
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True


@dataclass(frozen=True)
class ArrayFile:
    """An array on disk, of which a row or a run of rows is read when it is indexed."""

    file: LocalFile
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    offset: int = 0

    @classmethod
    def of_npy(cls, path: Path) -> "ArrayFile":
        array: Any = open_array(path)
        if not array.flags.c_contiguous:
            by_rows = cached(
                "arrays", [path], None, lambda to: np.save(to / "a", np.ascontiguousarray(array))
            )
            return cls.of_npy(by_rows / "a.npy")
        return cls(LocalFile.open(path, may_be_rewritten=True), array.dtype, array.shape, array.offset)

    @classmethod
    def of_raw(cls, path: Path, dtype: DTypeLike, shape: tuple[int, ...]) -> "ArrayFile":
        """Of what `tofile` wrote."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        return cls(LocalFile(path, size), np.dtype(dtype), shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: int | slice) -> Any:
        if not isinstance(rows, slice):
            row = range(len(self))[rows]
            return self[row : row + 1][0]
        start, stop, step = rows.indices(len(self))
        assert step == 1
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        data = self.file.read(self.offset + start * row_bytes, self.offset + max(start, stop) * row_bytes)
        return np.frombuffer(data, self.dtype).reshape(-1, *self.shape[1:])

    def chunks(self) -> Iterator[Any]:
        return (self[start : start + _CHUNK_ROWS] for start in range(0, len(self), _CHUNK_ROWS))
