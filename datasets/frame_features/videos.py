"""A folder of videos' features, of which any run of frames can be read without the rest."""

import contextlib
import hashlib
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np

from metaloom.datasets.files.cache import cached
from metaloom.errors import BadSampleError, InputError
from metaloom.models.tasks.segmentation.data import (
    FramesIn,
    by_frame,
    find_feature_files,
    finite_copy,
    is_table,
    read_stored,
)


class FeatureVideos:
    def __init__(self, folder: Path, frames_in: FramesIn | None, only: str = "*") -> None:
        """`only` is a shell pattern for the keys to keep."""
        everything = find_feature_files(folder)
        files = {key: path for key, path in everything.items() if fnmatchcase(key, only)}
        if not files:
            example = next(iter(everything))
            raise InputError(f"`only: {only}` matches no video in {folder}. Their keys are like {example}.")
        if frames_in is None:
            raise InputError(_ask_for_orientation(next(iter(files.values()))))
        self._frames_in = frames_in
        self._keys, self._paths = np.array(list(files)), np.array(list(map(str, files.values())))
        shapes, digest = np.zeros((len(files), 2), dtype=np.int64), hashlib.sha256()
        for index, key in enumerate(files):
            with contextlib.suppress(InputError):  # It fails again when it is read, as a bad sample.
                frames = self._open(index)
                shapes[index] = frames.shape
                stored = frames if frames_in == "rows" else frames.T
                digest.update(repr((key, frames.shape)).encode() + stored[len(stored) // 2].tobytes())
        self.lengths: np.ndarray = shapes[:, 0]
        """Frames in each video; 0 for one that cannot be opened."""
        self.width = self._common_width(shapes[:, 1])
        self.fingerprint = digest.hexdigest()

    def __len__(self) -> int:
        return len(self._keys)

    def key(self, index: int) -> str:
        return str(self._keys[index])

    def path(self, index: int) -> Path:
        return Path(self._paths[index])

    def read(self, index: int, start: int = 0, stop: int | None = None) -> np.ndarray:
        """float32 [T, D]."""
        try:
            frames = self._open(index)
            if frames.shape != (self.lengths[index], self.width):
                raise InputError(f"{self.path(index)} has changed since the job began. Start it again.")
            return finite_copy(frames[start:stop], self.path(index), start)
        except InputError as error:
            raise BadSampleError(str(error)) from None

    def _open(self, index: int) -> np.ndarray:
        path = mapped = self.path(index)
        if is_table(path) and path.exists():  # Parsed once, instead of once for each window.
            entry = cached("frame-features", [path], None, lambda to: np.save(to / "all", read_stored(path)))
            mapped = entry / "all.npy"
        return by_frame(read_stored(mapped), self._frames_in, path)

    def _common_width(self, widths: np.ndarray) -> int:
        first = int(np.argmax(widths > 0))
        self._open(first)  # If no file can be opened, this says why.
        if others := np.flatnonzero((widths > 0) & (widths != widths[first])).tolist():
            raise InputError(
                f"with `frames_in: {self._frames_in}`, {self.path(first)} has {widths[first]} features per "
                f"frame and {self.path(others[0])} has {widths[others[0]]}. Check `frames_in`, and that the "
                "folder holds one kind of features."
            )
        return int(widths[first])


def _ask_for_orientation(path: Path) -> str:
    rows, columns = by_frame(read_stored(path), "rows", path).shape
    return (
        f"say which way time runs. With `frames_in: rows`, {path} is {rows} frames of {columns} features; "
        f"with `frames_in: columns`, {columns} frames of {rows}."
    )
