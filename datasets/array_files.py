"""NumPy's .npy files, memory-mapped and never unpickled."""

from pathlib import Path

import numpy as np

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
