"""Finds the local file that a `path, path` row names."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from metaloom.datasets.captions.caption import WHOLE, Span
from metaloom.datasets.captions.keys import VIDEO_EXTENSIONS
from metaloom.errors import BadSampleError

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
_TIMED = re.compile(r"(?P<stem>.+)_(?P<start>\d+(\.\d+)?)_(?P<end>\d+(\.\d+)?)(?P<extension>\.\w+)?")


class MissingMediaError(BadSampleError):
    """A path row names a file that is not there."""


def locate(name: str, folders: Sequence[Path]) -> tuple[Path, Span]:
    """The file, and the seconds that a `_start_end` ending cuts from it."""
    if _URL.match(name):
        raise BadSampleError(f"{name[:200]} is a URL, and nothing is ever downloaded. Name a local file")
    if len(name) > 1024 or "\0" in name:
        raise BadSampleError("the row holds neither a base64 image nor a path")
    for relative, span in _readings(name.replace("\\", "/")):
        for folder in folders:
            for base in (folder, *folder.parents):
                if os.path.exists(base / relative):  # noqa: PTH110 (Path.exists raises for some names)
                    return base / relative, span
    raise MissingMediaError(f"{name} does not exist beside the yaml or in any folder above it")


def _readings(name: str) -> Iterator[tuple[str, Span]]:
    """The name as it stands comes first: in MSVD the times are part of the names of files already cut."""
    yield name, WHOLE
    timed = _TIMED.fullmatch(name)
    if timed and (span := (float(timed["start"]), float(timed["end"])))[0] < span[1]:
        yield timed["stem"] + (timed["extension"] or ""), span
        if not timed["extension"]:
            yield from ((f"{timed['stem']}.{extension}", span) for extension in sorted(VIDEO_EXTENSIONS))
