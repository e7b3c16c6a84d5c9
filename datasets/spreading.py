"""Picks a few of many frames or rows, from all along their length."""

import numpy as np


def spread(
    count: int, wanted: int, rng: np.random.Generator | None = None, view: tuple[int, int] = (0, 1)
) -> list[int]:
    """Cuts `count` frames into `wanted` equal parts and picks the frame at the same place in each.

    The place is random with `rng`, and otherwise the middle of the i-th of n slices for `view=(i, n)`. With
    too few frames it is always the middle, which repeats them evenly.
    """
    place, places = view
    if not 0 <= place < places:
        raise ValueError(f"view must be (i, n) with 0 <= i < n, not {view}")
    if count <= wanted:
        place, places = 0, 1
    elif rng is not None:
        place, places = int(rng.integers(count)), count
    return [(2 * (part * places + place) + 1) * count // (2 * places * wanted) for part in range(wanted)]


def at_most(wanted: int, count: int) -> list[int]:
    """Evenly spread places among `count`, without repeats."""
    return spread(count, min(count, wanted))
