"""What the loader needs from a dataset, and how one batch is read from it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from metaloom.datasets.errors import BadSampleError, RunError
from metaloom.datasets.randomness import keyed_rng

_MOST_ATTEMPTS = 50


class Source(Protocol):
    """A picklable dataset. All its randomness comes from the generator it is handed."""

    @property
    def fingerprint(self) -> str:
        """Changes when the contents do, so that a run is never resumed on other data."""

    def __len__(self) -> int: ...

    def key(self, index: int) -> str:
        """A sample's name in messages and plans. Cheap, and never an error."""

    def example(self, index: int, rng: np.random.Generator) -> Any:
        """Raises BadSampleError for a sample that cannot be read."""

    def collate(self, examples: list[Any]) -> Any:
        """Joins examples into tensors, which may be nested in named tuples, lists and dicts."""


@dataclass(frozen=True)
class BadSample:
    dataset: str
    index: int
    key: str
    reason: str


class Loaded(NamedTuple):
    data: Any
    """None when no example could be read."""
    indices: list[int]
    bad: list[BadSample]


@dataclass(frozen=True)
class Job:
    """One batch to read. A sample's generator is keyed by `keys` and its position."""

    dataset: str
    indices: Sequence[int]
    positions: Sequence[int]
    keys: tuple[int | str, ...]
    replace_bad: bool

    def read(self, source: Source, announce: Callable[[int], None]) -> Loaded:
        """`announce` hears of each index before it is read."""
        examples, indices, bad = [], [], []
        for index, position in zip(self.indices, self.positions, strict=True):
            for attempt in range(_MOST_ATTEMPTS):
                rng = keyed_rng(*self.keys, position, attempt)
                if attempt:
                    index = int(rng.integers(len(source)))
                announce(index)
                try:
                    examples.append(source.example(index, rng))
                    indices.append(index)
                    break
                except BadSampleError as error:
                    bad.append(BadSample(self.dataset, index, source.key(index), str(error)))
                    if not self.replace_bad:
                        break
            else:
                raise RunError(
                    f"{self.dataset}: {_MOST_ATTEMPTS} samples in a row could not be read. "
                    f"Check it with `metaloom data lint`. The last was {bad[-1].key}: {bad[-1].reason}"
                )
        return Loaded(source.collate(examples) if examples else None, indices, bad)
