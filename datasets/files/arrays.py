"""Files of numbers: .npy arrays, memory-mapped and never unpickled, and text tables of integers."""

import re
import warnings
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from metaloom.datasets.files.text import read_text
from metaloom.errors import InputError


def open_array(path: Path) -> np.ndarray:
    """A read-only map. Pickling one copies it, so a source keeps the path and opens it in each process."""
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path.") from None
    except (ValueError, EOFError, SyntaxError) as error:
        raise InputError(f"{path} is not a whole .npy array ({error}). Write it with numpy.save.") from None
    if array.dtype.kind not in "fiu":
        raise InputError(f"{path} holds {array.dtype} values. Save an array of numbers.")
    return array


def read_number_table(path: Path) -> NDArray[np.int64]:
    """[lines, columns]. Empty lines are skipped."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about an empty file
            return np.loadtxt(path, np.int64, comments=None, ndmin=2, encoding="utf-8-sig")
    except (ValueError, OSError):
        return _read_line_by_line(path)


def _read_line_by_line(path: Path) -> NDArray[np.int64]:
    """Slower, but takes any encoding and separator, and can name a bad line."""
    rows: list[list[int]] = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        cells = re.findall(r'[^\s,;"]+', line)
        if not cells:
            continue
        if not all(re.fullmatch(r"-?[0-9]{1,18}", cell) for cell in cells):
            raise InputError(
                f"{path}, line {number}: {line[:60]!r} should be whole numbers only. Correct it."
            )
        if rows and len(cells) != len(rows[0]):
            raise InputError(
                f"{path}, line {number}: {len(cells)} numbers, where earlier lines have {len(rows[0])}. "
                "If the file was cut short, copy it again."
            )
        rows.append(list(map(int, cells)))
    return np.array(rows or np.empty((0, 1)), np.int64)
