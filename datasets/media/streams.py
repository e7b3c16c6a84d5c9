"""Media as a stream for a decoder, whether it is on disk, in memory or behind a caller's file object."""

import io
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import IO

from metaloom.errors import BadSampleError

MediaFile = Path | bytes | IO[bytes]
"""One image or video. A file object must be seekable; it is read from its start, and is never closed."""


class MediaStream(io.RawIOBase):
    """Keeps a failed read from the decoders, which would take it for damage or for the end of the file."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._position = 0
        self._failure: BaseException | None = None
        self.size = file.seek(0, io.SEEK_END)

    def raise_failure(self) -> None:
        if self._failure:
            raise self._failure from self._failure.__cause__

    def read(self, size: int | None = -1) -> bytes:
        data = self.read_at(self._position, self.size if size is None or size < 0 else size)
        self._position += len(data)
        return data

    def read_at(self, start: int, size: int) -> bytes:
        """Leaves the position, which a decoder relies on, where it is."""
        size = min(size, self.size - start) if start >= 0 else 0
        data = b""
        try:
            while len(data) < size and not self._failure:
                self._file.seek(start + len(data))
                if not (part := self._file.read(size - len(data))):
                    break
                data += part
        except BaseException as error:
            self._failure = error
        return data

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, (0, self._position, self.size)[whence] + offset)
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True


@contextmanager
def open_stream(media: MediaFile) -> Iterator[MediaStream]:
    """A failed read replaces whatever the block made of it. An OSError becomes a BadSampleError."""
    try:
        with _opened(media) as file:
            stream = MediaStream(file)
            try:
                yield stream
            finally:
                stream.raise_failure()
    except OSError as error:
        name = media.name if isinstance(media, Path) else "the file"
        raise BadSampleError(f"{name} cannot be read ({error.strerror or error})") from error


def read_all(media: MediaFile) -> bytes:
    if isinstance(media, bytes):
        return media
    with open_stream(media) as stream:
        return stream.read()


def _opened(media: MediaFile) -> AbstractContextManager[IO[bytes]]:
    if not isinstance(media, Path):
        return nullcontext(io.BytesIO(media) if isinstance(media, bytes) else media)
    if not media.is_file():  # opening a pipe would wait for ever
        raise BadSampleError(f"{media.name} is not a file")
    return media.open("rb", buffering=0)
