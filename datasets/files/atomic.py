"""Writes that either happen whole or leave the old contents, even if the power fails."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from metaloom.errors import RunError


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """The error of a failed write does not name its file."""
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Could not write {path}: {error.strerror}. Run the same command again once it can be."
        ) from error


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def replace_text(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.partial")
    with writing(path):
        draft.write_text(text, encoding="utf-8")
        flush(draft)
        draft.replace(path)


def publish_folder(draft: Path, folder: Path) -> None:
    """Gives a finished folder its name, in place of any that had it."""
    for path in [*draft.rglob("*"), draft]:
        flush(path)
    old = _set_aside(folder)
    draft.rename(folder)
    flush(folder.parent)
    shutil.rmtree(old, ignore_errors=True)


def remove_folder(folder: Path) -> None:
    shutil.rmtree(_set_aside(folder), ignore_errors=True)


def _set_aside(folder: Path) -> Path:
    """Deleting takes time, and a half-deleted folder must not keep its name."""
    old = folder.with_name(f".{folder.name}.old.partial")
    shutil.rmtree(old, ignore_errors=True)
    if folder.exists():
        folder.rename(old)
    return old


@contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """A file that takes its name only once it is complete."""
    draft = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with draft.open("wb") as file:
            yield file
        draft.replace(path)
    finally:
        if draft.exists():
            draft.unlink()
