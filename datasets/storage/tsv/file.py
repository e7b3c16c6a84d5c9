"""Random access to the rows of one TSV, by positional reads that threads and forked workers can share."""

import codecs
import functools
import mmap
import os
import struct
import weakref
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from metaloom.datasets.files.cache import file_stamp
from metaloom.datasets.storage.storage import sampled_digest
from metaloom.datasets.storage.tsv.line_index import MAX_ROW_BYTES, binary_index, stale_index_fix
from metaloom.errors import BadSampleError, InputError

MAX_OPEN_FILES = 64
"""Per process, over all datasets. Each takes two descriptors: the TSV and its mapped index."""
MAX_KEY_BYTES = 4096


@dataclass(frozen=True, eq=False)
class TsvFile:
    """Holds no descriptors, so it pickles. Reading raises BadSampleError, which callers give a place."""

    path: Path
    index: Path
    rows: int
    size: int

    @classmethod
    def open(cls, path: Path) -> "TsvFile":
        try:
            index = binary_index(path)
            return cls(path, index, index.stat().st_size // 8, path.stat().st_size)
        except OSError as error:
            raise InputError(f"{error.filename or path} cannot be read: {error.strerror}.") from error

    @property
    def stamp(self) -> Hashable:
        return file_stamp(self.path), file_stamp(self.index)

    def digest(self, budget: int) -> bytes:
        """Of every row's offset, and of as much of the content as `budget` buys."""
        offsets = np.fromfile(self.index, "<i8")
        if len(backwards := np.flatnonzero(offsets[1:] <= offsets[:-1])):
            raise InputError(
                f"{self.path} does not fit its index: row {backwards[0] + 1} does not start after the row "
                f"before it. {stale_index_fix(self.path)}"
            )
        return sampled_digest(self.path, budget, offsets.data)

    def bounds(self, row: int) -> tuple[int, int]:
        """The offsets of the row's first byte and of the next row's."""
        offsets = _handles(self).offsets
        if row + 1 < self.rows:
            start, end = struct.unpack_from("<2q", offsets, 8 * row)
        else:
            start, end = struct.unpack_from("<q", offsets, 8 * row)[0], self.size
        if not 0 <= start < end <= self.size:
            raise self._stale()
        if end - start > MAX_ROW_BYTES:
            raise BadSampleError(f"the row is over the limit of {MAX_ROW_BYTES >> 20} MiB")
        return start, end

    def read(self, start: int, end: int) -> bytes:
        handles = _handles(self)
        try:
            data = os.pread(handles.descriptor, end - start, start)
        except OSError as error:
            raise BadSampleError(f"the file cannot be read ({error.strerror})") from error
        if len(data) < end - start:
            raise BadSampleError("the file has shrunk since it was opened")
        return data

    def head(self, row: int, length: int) -> bytes:
        """The first `length` bytes of a row, or all of it."""
        start, end = self.bounds(row)
        if row > 0 and (start == 0 or self.read(start - 1, start) != b"\n"):
            raise self._stale()
        return self.read(start, min(end, start + length))

    def row(self, row: int) -> bytes:
        """A whole row with its line end, checked to be exactly one line."""
        data = self.head(row, MAX_ROW_BYTES)
        line_end = data.find(b"\n")
        if (line_end < 0 and row + 1 < self.rows) or (line_end >= 0 and data[line_end:].strip()):
            raise self._stale()
        return data

    def key(self, row: int) -> str:
        key, tab, _ = self.head(row, MAX_KEY_BYTES).partition(b"\t")
        if not tab or b"\n" in key:
            raise BadSampleError("the row has no tab after its key")
        return decode_key(key)

    def keys(self) -> Iterator[str | None]:
        """Every row's key, or None where the row is damaged."""
        for row in range(self.rows):
            try:
                yield self.key(row)
            except BadSampleError:
                yield None

    def _stale(self) -> BadSampleError:
        return BadSampleError(
            f"the row is not where the index says. {stale_index_fix(self.path).rstrip('.')}"
        )


def decode_key(field: bytes) -> str:
    return field.removeprefix(codecs.BOM_UTF8).decode(errors="replace").strip()


class _Handles:
    """Closed when the last reader lets go, so that leaving the cache never cuts a read short."""

    def __init__(self, file: TsvFile) -> None:
        self.descriptor = os.open(file.path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)
        if os.fstat(self.descriptor).st_size != file.size:
            raise BadSampleError("the file has changed since the dataset was opened")
        with file.index.open("rb") as index:
            self.offsets = mmap.mmap(index.fileno(), 8 * file.rows, access=mmap.ACCESS_READ)


@functools.lru_cache(MAX_OPEN_FILES)
def _handles(file: TsvFile) -> _Handles:
    try:
        return _Handles(file)
    except (OSError, ValueError) as error:
        raise BadSampleError(f"the file or its index can no longer be opened ({error})") from error
