"""Keeps what is derived from a dataset's files, so that it is computed once and by one process."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from metaloom.datasets.files.atomic import drafting
from metaloom.errors import InputError

CACHE_FORMAT = 1
"""Part of every entry's name. Raise it when an entry's layout, or the way it is derived, changes."""


def cache_folder() -> Path:
    if chosen := os.environ.get("METALOOM_CACHE"):
        return Path(chosen).absolute()
    with suppress(OSError, RuntimeError):
        usual = user_cache_path("metaloom", ensure_exists=True)
        if os.access(usual, os.W_OK):
            return usual
    return Path(tempfile.gettempdir()) / f"metaloom-{os.getuid()}"


def cached(kind: str, sources: Iterable[Path], settings: object, build: Callable[[Path], None]) -> Path:
    """The folder that `build` filled for these sources as they are now. It is whole or absent."""
    identity = repr((settings, [file_stamp(source) for source in sources]))
    name = hashlib.sha256(identity.encode()).hexdigest()[:32]
    entry = cache_folder() / f"{kind}-v{CACHE_FORMAT}" / name
    if entry.is_dir():
        return entry
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with ExitStack() as held:
            with suppress(OSError):  # where locks do not work, each process builds its own and the first wins
                held.enter_context(FileLock(entry.with_suffix(".lock"), fallback_to_soft=False))
            if not entry.is_dir():
                with drafting(entry, racing=True) as draft:
                    draft.mkdir()
                    build(draft)
    except OSError as error:
        raise InputError(
            f"The index cache {entry.parent} cannot be filled: {error}. "
            "Set METALOOM_CACHE to a writable folder with free space."
        ) from error
    return entry


def file_stamp(path: Path) -> tuple[str, int, int, int]:
    """Changes whenever the file does."""
    status = path.stat()
    return str(path.absolute()), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def media_stamps(path: Path) -> list[tuple[str, int, int, int]]:
    """Changes whenever a media file, or a folder of frames, does."""
    return sorted(map(file_stamp, path.iterdir() if path.is_dir() else [path]))
