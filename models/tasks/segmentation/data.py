"""Files that hold one feature vector per video frame, as .npy or as a table of numbers."""

from pathlib import Path
from typing import Literal

import numpy as np

from metaloom.datasets.array_files import open_array
from metaloom.datasets.files.folders import files_below
from metaloom.datasets.files.text import read_text
from metaloom.errors import InputError

FramesIn = Literal["rows", "columns"]
"""Which way time runs in a stored array. Both are common, and a shape cannot tell them apart."""

_SUFFIXES = (".npy", ".txt", ".csv", ".tsv")
_FEATURE_FOLDERS = ("features", "I3D_2048_features")


def find_feature_files(folder: Path) -> dict[str, Path]:
    """Those of a dataset's folder, or of a folder of features. A key is a path in it, without the suffix."""
    if not folder.is_dir():
        state = "is a file" if folder.exists() else "does not exist"
        raise InputError(f"{folder} {state}. Give a folder of feature files, or one that holds features/.")
    folder = next((folder / name for name in _FEATURE_FOLDERS if (folder / name).is_dir()), folder)
    found: dict[str, Path] = {}
    for path in files_below(folder):
        key = path.relative_to(folder).with_suffix("").as_posix()
        is_about_labels = key.partition("/")[0] in ("groundTruth", "mapping")
        if path.suffix.lower() not in _SUFFIXES or is_about_labels:
            continue
        if found.setdefault(key, path) != path:
            raise InputError(f"{found[key]} and {path} are both the video '{key}'. Move one of them away.")
    if not found:
        raise InputError(f"{folder} holds no {', '.join(_SUFFIXES)} files. Give a folder of feature files.")
    return found


def is_table(path: Path) -> bool:
    return path.suffix.lower() != ".npy"


def read_stored(path: Path) -> np.ndarray:
    """A file's array, the way round that it is stored."""
    return _read_table(path) if is_table(path) else open_array(path)


def by_frame(stored: np.ndarray, frames_in: FramesIn, name: object) -> np.ndarray:
    """A view [T, D], which reads nothing."""
    if stored.ndim != 2 or not stored.size:
        raise InputError(f"{name} has the shape {list(stored.shape)}. Give a matrix of frames and features.")
    frames = stored if frames_in == "rows" else stored.T
    if len(frames) < 2:
        raise InputError(f"{name} has one frame in its {frames_in}, and predicting one takes another.")
    return frames


def finite_copy(frames: np.ndarray, name: object, first: int = 0) -> np.ndarray:
    """float32 [T, D], in memory. `first` is the number of its first frame in the video."""
    with np.errstate(over="ignore"):
        copy = np.array(frames, dtype=np.float32, order="C")
    if not (is_finite := np.isfinite(copy).all(axis=1)).all():
        frame = first + int(is_finite.argmin())
        raise InputError(f"{name}: frame {frame} holds NaN or infinity. Extract its features again.")
    return copy


def _read_table(path: Path) -> np.ndarray:
    numbered = enumerate((line.strip().rstrip(" \t,;") for line in read_text(path).split("\n")), 1)
    # numpy.savetxt's comments start with "# ". A spreadsheet's #N/A is not one.
    lines = {number: line for number, line in numbered if line and line[:2].strip() != "#"}
    if not lines:
        raise InputError(f"{path} holds no numbers. Extract its features again.")
    number, first = next(iter(lines.items()))
    # One separator for the whole file, so that a decimal comma is an error instead of two numbers.
    separator = next((mark for mark in ";," if mark in first), None)
    try:
        table = np.loadtxt(
            lines.values(), np.float32, comments=None, delimiter=separator, quotechar='"', ndmin=2
        )
    except ValueError:
        raise InputError(f"{path}, {_first_fault(lines, separator)}") from None
    if table.shape[1] > 2 and np.array_equal(table[0], np.arange(table.shape[1])):
        raise InputError(f"{path}, line {number}: these are column numbers. Save it without a header.")
    return table


def _first_fault(lines: dict[int, str], separator: str | None) -> str:
    width = len(next(iter(lines.values())).split(separator))
    for number, line in lines.items():
        cells = line.split(separator)
        for cell in (cell.strip().strip('"') for cell in cells):
            try:
                float(cell)
            except ValueError:
                return f"line {number}: '{cell[:40]}' is not a number. Write numbers alone, as in -1.5."
        if len(cells) != width:
            return f"line {number}: {len(cells)} numbers, where the first row has {width}. Make them equal."
    return "its rows are not plain numbers. Write it with numpy.save or numpy.savetxt."
