"""The shuffle for storage that is read a block at a time, such as Parquet's row groups."""

import functools
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from metaloom.datasets.sampling import shuffled

WINDOW_BYTES = 2**31
"""A dataset up to this size is shuffled as a whole. Changing it changes the order of runs."""

_Numbers = NDArray[np.int64]
_Keys = tuple[int | str, ...]


@dataclass(frozen=True, eq=False)
class BlockOrder:
    """Each pass shuffles the blocks, cuts them into windows, and shuffles the samples of each window."""

    starts: _Numbers
    """The first sample of each block."""
    window: int
    """The most blocks that are in use at one time."""

    def __call__(self, places: _Numbers, samples: range, keys: _Keys) -> _Numbers:
        """What stands at `places` in the pass over `samples` that `keys` name."""
        firsts, bounds, windows = _laid_out(self, samples, keys)
        numbers = windows.searchsorted(places, "right") - 1
        spots = np.empty_like(places)
        for number in np.unique(numbers).tolist():
            start, stop = windows[number : number + 2].tolist()
            here = numbers == number
            spots[here] = start + shuffled(places[here] - start, stop - start, *keys, number)
        blocks = bounds.searchsorted(spots, "right") - 1
        indices: _Numbers = firsts[blocks] + spots - bounds[blocks]
        return indices


@functools.lru_cache(64)
def _laid_out(order: BlockOrder, samples: range, keys: _Keys) -> tuple[_Numbers, _Numbers, _Numbers]:
    """The shuffled blocks end to end: each one's first sample, their bounds, and the windows' bounds."""
    edges = np.unique(np.append(order.starts, samples.stop).clip(samples.start, samples.stop))
    count = len(edges) - 1
    blocks = shuffled(np.arange(count), count, *keys, "blocks")
    bounds = np.concatenate([[0], np.diff(edges)[blocks].cumsum()])
    windows = -(-count // order.window)
    return edges[blocks], bounds, bounds[np.arange(windows + 1) * count // windows]
