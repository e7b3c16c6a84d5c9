"""Which patches and words are hidden from the model."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

PATCH = 32
"""Pixels on a side of the square that one mask entry, and one video token, stands for."""

MaskKind = Literal["random", "block", "attended"]


def mask_patches(
    kind: MaskKind, shape: tuple[int, int, int], rate: float, rng: np.random.Generator
) -> NDArray[np.bool_]:
    """A mask over (frames, rows, columns). An attended one is random until the model moves it."""
    return _boxes(shape, rng) if kind == "block" else rng.random(shape) < rate


def _boxes(shape: tuple[int, int, int], rng: np.random.Generator) -> NDArray[np.bool_]:
    """One box per frame, each shorter than the clip and at most two thirds of the grid on a side."""
    frames, rows, columns = shape
    longest = np.maximum(1, [frames - 1, rows * 2 // 3, columns * 2 // 3])
    sides = rng.integers(1, longest + 1, size=(frames, 3))
    corners = rng.integers(0, np.array(shape) - sides + 1)
    offsets = np.indices(shape)[..., None] - corners.T[:, None, None, None]
    inside = (offsets >= 0) & (offsets < sides.T[:, None, None, None])
    return np.asarray(inside.all(axis=0).any(axis=-1))


def mask_words(ordinary: NDArray[np.bool_], rate: float, rng: np.random.Generator) -> NDArray[np.bool_]:
    """A mask that takes each ordinary token with probability `rate`."""
    return ordinary & (rng.random(len(ordinary)) < rate)
