"""Media files that a row names by path: where they are, and whether they change under a run."""

import logging
import math
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from metaloom.datasets.captions.caption import WHOLE, Span
from metaloom.datasets.captions.keys import VIDEO_EXTENSIONS
from metaloom.datasets.files.remote import is_url
from metaloom.datasets.media.readers import VideoReader, open_media
from metaloom.errors import BadSampleError

_TIMED = re.compile(r"(?P<stem>.+)_(?P<start>\d+(\.\d+)?)_(?P<end>\d+(\.\d+)?)(?P<extension>\.\w+)?")


class MissingMediaError(BadSampleError):
    """A row names a file that is not there."""


class NamedFiles:
    """Those of one shard. A name is looked for in each of `folders`, and in every folder above them."""

    def __init__(self, *folders: Path) -> None:
        self.since = math.inf
        """A file written later than this, in nanoseconds, is warned of. The fingerprint would not tell."""
        self._folders = folders

    def reader(self, name: str, wanted: int, span: Span) -> VideoReader:
        path, named_span = self.locate(name)
        return self.reader_of(path, wanted, named_span if span == WHOLE else span)

    def reader_of(self, path: Path, wanted: int, span: Span) -> VideoReader:
        with suppress(OSError):
            if path.stat().st_ctime_ns > self.since:
                self.since = math.inf  # once is enough
                logging.getLogger("metaloom").warning(
                    "%s has changed since this run began, and others may have. Its samples now differ from "
                    "those of an undisturbed run. If that was not meant, put the file back.",
                    path,
                )
        return open_media(path, wanted, span)

    def locate(self, name: str) -> tuple[Path, Span]:
        """The file, and the seconds that a `_start_end` ending cuts from it."""
        if is_url(name):
            raise BadSampleError(f"{name[:200]} is a URL, and a row's is never followed. Name a local file")
        if len(name) > 1024 or "\0" in name:
            raise BadSampleError("the row holds neither a base64 image nor a path")
        for relative, span in _readings(name.replace("\\", "/")):
            for base in _upwards(self._folders):
                if os.path.exists(base / relative):  # noqa: PTH110 (Path.exists raises for some names)
                    return base / relative, span
        raise MissingMediaError(f"{name} does not exist beside the yaml or in any folder above it")


def _upwards(folders: Sequence[Path]) -> Iterator[Path]:
    for folder in folders:
        yield folder
        yield from folder.parents


def _readings(name: str) -> Iterator[tuple[str, Span]]:
    """The name as it stands comes first: in MSVD the times are part of the names of files already cut."""
    yield name, WHOLE
    timed = _TIMED.fullmatch(name)
    if timed and (span := (float(timed["start"]), float(timed["end"])))[0] < span[1]:
        yield timed["stem"] + (timed["extension"] or ""), span
        if not timed["extension"]:
            yield from ((f"{timed['stem']}.{extension}", span) for extension in sorted(VIDEO_EXTENSIONS))
