"""Opens an image file, a video file or a folder of frames as a reel."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path

from metaloom.datasets.captions.caption import WHOLE, Span
from metaloom.datasets.captions.keys import IMAGE_EXTENSIONS
from metaloom.datasets.files.text import missing_file
from metaloom.datasets.media.images import is_still_file
from metaloom.datasets.media.reels import PACKED_FRAMES, Picture, Reel, StillReel
from metaloom.datasets.spreading import at_most
from metaloom.errors import BadSampleError


def open_media(path: Path, wanted: int, span: Span = WHOLE) -> Reel:
    """A reel from which `wanted` frames can be picked. Only a video file has times for `span` to cut."""
    if path.is_dir():
        files = frame_files(path)
        if not files:
            raise BadSampleError("the folder holds no images")
        return thinned(lambda number: _read(files[number]), len(files), wanted)
    if not path.is_file():
        raise BadSampleError(missing_file(path).rstrip("."))
    if is_still_file(path):
        return StillReel(lambda _: _read(path), [0])
    from metaloom.datasets.media.videos import VideoReel

    return VideoReel(path, max(PACKED_FRAMES, wanted), span)


def thinned(fetch: Callable[[int], Picture], count: int, wanted: int) -> Reel:
    """Those of `count` loose frames that `pack` would keep."""
    return StillReel(fetch, at_most(max(PACKED_FRAMES, wanted), count))


def frame_files(folder: Path) -> list[Path]:
    try:
        names = [entry.name for entry in folder.iterdir()]
    except OSError as error:
        raise BadSampleError(f"the folder cannot be read ({error.strerror})") from error
    return [folder / name for name in in_number_order(filter(is_image_name, names))]


def is_image_name(name: str) -> bool:
    return not name.startswith(".") and "." in name and name.rpartition(".")[2].lower() in IMAGE_EXTENSIONS


def in_number_order(names: Iterable[str]) -> list[str]:
    """Sorts 2.jpg before 10.jpg."""

    def order(name: str) -> tuple[list[int | str], str]:
        parts = re.split(r"([0-9]+)", name.casefold())
        return [int(part) if place % 2 else part for place, part in enumerate(parts)], name

    return sorted(names, key=order)


def _read(path: Path) -> bytes:
    try:
        if not path.is_file():
            raise BadSampleError(f"{path.name} is not a file")
        return path.read_bytes()
    except OSError as error:
        raise BadSampleError(f"{path.name} cannot be read ({error.strerror})") from error
