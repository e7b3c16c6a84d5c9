"""Text files with one sentence on each line."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from metaloom.datasets.files.text import read_text
from metaloom.errors import BadSampleError, InputError


class SentenceFile:
    """A line's number says what it belongs to, so an empty line keeps its place, unless it is at the end."""

    def __init__(self, path: Path) -> None:
        self.path = path
        text = "\n".join(" ".join(line.split()) for line in read_text(path).rstrip().split("\n"))
        if not text:
            raise InputError(f"{path} is empty. Write one sentence on each line.")
        self._bytes = f"\n{text}\n".encode()
        self._breaks = np.flatnonzero(np.frombuffer(self._bytes, np.uint8) == ord("\n"))
        self.fingerprint = hashlib.sha256(self._bytes).hexdigest()[:16]

    def __len__(self) -> int:
        return len(self._breaks) - 1

    def __iter__(self) -> Iterator[str]:
        """The sentences, without the empty lines."""
        return filter(None, map(self._line, range(len(self))))

    def key(self, index: int) -> str:
        return f"{self.path.name}:{index + 1}"

    def sentence(self, index: int) -> str:
        if line := self._line(index):
            return line
        raise BadSampleError(f"{self.path}, line {index + 1}: it is empty. Write its sentence there.")

    def size_in_words(self) -> str:
        """For a message about a count that does not fit, which a stray empty line often explains."""
        empty = np.flatnonzero(np.diff(self._breaks) == 1)
        note = f" (line {empty[0] + 1} is empty, and counts)" if len(empty) else ""
        return f"{self.path} has {len(self):,} lines{note}"

    def _line(self, index: int) -> str:
        return self._bytes[self._breaks[index] + 1 : self._breaks[index + 1]].decode()
