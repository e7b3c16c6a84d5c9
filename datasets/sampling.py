"""Chooses without state: random numbers that are a function of keys, and evenly spread picks."""

import hashlib
import json

import numpy as np
from numpy.typing import NDArray

_FEISTEL_ROUNDS = 8


def keyed_seed(*keys: int | str) -> int:
    """A 63-bit number that is the same for these keys in every process and on every machine."""
    digest = hashlib.blake2b(json.dumps(keys).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def keyed_rng(*keys: int | str) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64(keyed_seed(*keys)))


def shuffled(positions: NDArray[np.int64], length: int, *keys: int | str) -> NDArray[np.int64]:
    """What stands at `positions` in a shuffle of range(length), without making the shuffle.

    A Feistel network permutes the next power of four; values that land outside go through again.
    """
    half_bits = max(2, ((length - 1).bit_length() + 1) // 2)
    round_keys = keyed_rng(*keys).integers(0, 2**64, _FEISTEL_ROUNDS, dtype=np.uint64)
    values = positions.astype(np.uint64)
    pending = np.ones(len(values), dtype=bool)
    while pending.any():
        values[pending] = _feistel(values[pending], half_bits, round_keys)
        pending = values >= length
    return values.astype(np.int64)


def _feistel(
    values: NDArray[np.uint64], half_bits: int, round_keys: NDArray[np.uint64]
) -> NDArray[np.uint64]:
    shift = np.uint64(half_bits)
    left, right = values >> shift, values & np.uint64((1 << half_bits) - 1)
    for key in round_keys:
        # SplitMix64's multipliers; the top bits of the product depend on every bit of the input.
        mixed = (right + key) * np.uint64(0xBF58476D1CE4E5B9)
        mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        left, right = right, left ^ (mixed >> np.uint64(64 - half_bits))
    permuted: NDArray[np.uint64] = (left << shift) | right
    return permuted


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
