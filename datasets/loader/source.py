"""What the loader needs from a dataset, and how one batch is read from it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from metaloom.datasets.sampling import at_most, keyed_rng
from metaloom.errors import BadSampleError, RunError

_MOST_ATTEMPTS = 50
_SAMPLES_TO_TRY = 8


class Source(Protocol):
    """A picklable dataset. All its randomness comes from the generator it is handed.

    It may also have:
    - `prefetch(indices)`, which starts the reads of samples that are wanted soon. It is told of each twice,
      and neither waits nor raises.
    - `watch(since_ns)`, which is told when the run first started, so that it can notice files written since.
    - `order`, a `plan.Shuffle` to use in place of the exact one, or None.
    """

    @property
    def fingerprint(self) -> str:
        """Changes when the contents do, so that a run is never resumed on other data."""

    def __len__(self) -> int: ...

    def key(self, index: int) -> str:
        """A sample's name in messages and plans. Cheap, and never an error."""

    def example(self, index: int, rng: np.random.Generator) -> Any:
        """Raises BadSampleError for a sample that cannot be read. Any other RunError stops the run."""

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
        begun = []
        for index, position in zip(self.indices, self.positions, strict=True):
            announce(index)
            begun.append(_begin(source, index, keyed_rng(*self.keys, position, 0)))
        for index, position, finish in zip(self.indices, self.positions, begun, strict=True):
            for attempt in range(_MOST_ATTEMPTS):
                if attempt:
                    rng = keyed_rng(*self.keys, position, attempt)
                    index = int(rng.integers(len(source)))
                    finish = partial(source.example, index, rng)
                announce(index)
                try:
                    examples.append(finish())
                    indices.append(index)
                    break
                except BadSampleError as error:
                    bad.append(BadSample(self.dataset, index, source.key(index), str(error)))
                    if not self.replace_bad:
                        break
            else:
                raise RunError(
                    f"{self.dataset}: {_MOST_ATTEMPTS} samples in a row could not be read. "
                    f"Mend its data, or leave it out. The last was {bad[-1].key}: {bad[-1].reason}"
                )
        return Loaded(source.collate(examples) if examples else None, indices, bad)


def none_readable(name: object, count: int, read: Callable[[int], object]) -> list[str]:
    """Tries a few samples. One bad one is no reason not to start, but nothing except bad ones is."""
    errors = []
    for index in at_most(_SAMPLES_TO_TRY, count):
        try:
            read(index)
            return []
        except BadSampleError as error:
            errors.append(error)
    return [f"{name}: none of the {len(errors)} samples tried can be read. Replace them. {errors[0]}"]


def _begin(source: Source, index: int, rng: np.random.Generator) -> Callable[[], Any]:
    """A source with `begin` does its small work for the whole batch first, and returns the decoding.

    Between two decodes, which empty the processor's caches, that work takes three times as long.
    """
    # A subclass that overrides only `example` means that to be called.
    defining = next((vars(kind) for kind in type(source).__mro__ if "example" in vars(kind)), None)
    if defining and "begin" in defining:
        try:
            return source.begin(index, rng)  # type: ignore[attr-defined, no-any-return]
        except BadSampleError as error:
            return partial(_raise, error)
    return partial(source.example, index, rng)


def _raise(error: Exception) -> None:
    raise error
