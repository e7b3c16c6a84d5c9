"""The MetaLoader: one rank's micro-batches for every step of a plan, from one pool of workers."""

import contextlib
import itertools
import math
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np

from metaloom.datasets.loader.plan import Order, Origin, PlannedBatch, Schedule, StepPlan, Stream
from metaloom.datasets.loader.source import BadSample, Job, Source
from metaloom.datasets.loader.workers import Workers
from metaloom.errors import InputError


@dataclass(frozen=True)
class RankSlice:
    """The slots of one micro-batch, which may be none, among those that all ranks hold at that moment."""

    slots: range
    held: range

    @property
    def offset(self) -> int:
        """Where its slots start among those held."""
        return self.slots.start - self.held.start if self.slots else 0


@dataclass(frozen=True)
class BatchSplit:
    batch: int
    micro_batch: int | None = None
    """The most slots that a rank takes at once."""
    group: int = 1
    """Runs of this many slots are never split, because they supply each other's negatives."""
    pool: int | None = None
    """Runs of this many slots may be split over ranks, and over time only with `caches_gradients`."""
    partitions: int = 1
    """The batch is this many equal parts, and a rank should keep to as few of them as it can."""
    caches_gradients: bool = False

    def problems(self, world_size: int) -> list[str]:
        group, pool = min(self.group, self.batch), min(self.pool or 1, self.batch)
        if self.partitions > 1 and self.batch % (self.partitions * self.group):
            return [
                f"partitions is {self.partitions}; make batch a multiple of {self.partitions * self.group}, "
                "so that the parts are equal and split no negative group."
            ]
        if self.pool and pool < self.batch and pool % group:
            return [f"contrastive_pool is {pool}; make it a multiple of negative_group, which is {group}."]
        if self.micro_batch is None:
            return []
        if self.micro_batch < group:
            return [
                f"micro_batch is {self.micro_batch}, but a negative group of {group} cannot be split. "
                f"Raise micro_batch to {group} or lower negative_group."
            ]
        capacity = self._slots_per_rank(world_size) * world_size
        if pool > capacity and not self.caches_gradients:
            return [
                f"the contrastive pool of {pool} is more than the {capacity} samples that {world_size} "
                f"rank(s) hold at once. Set contrastive_pool to {capacity} or less, raise micro_batch, "
                "or add ranks."
            ]
        return []

    def needs_caching(self, world_size: int) -> bool:
        """Whether a pool is more than all ranks hold at once."""
        return min(self.pool or 1, self.batch) > self._slots_per_rank(world_size) * world_size

    def rank_slices(self, rank: int, world_size: int) -> list[RankSlice]:
        """A rank's micro-batches. Every rank has as many, so that their collectives line up."""
        per_rank = self._slots_per_rank(world_size)
        at_once = per_rank * world_size
        if self.pool and self.pool <= at_once < self.batch:
            at_once -= at_once % self.pool
        starts = range(0, self.batch, at_once)
        rounds = [range(start, min(start + at_once, self.batch)) for start in starts]
        return [RankSlice(held[rank * per_rank : (rank + 1) * per_rank], held) for held in rounds]

    def planned_slots(self, rank_slice: RankSlice) -> list[int]:
        """The plan's slots that fill a slice. A slice without any borrows the first group held.

        They are the slice's own, unless partitions meet accumulation. Then each round takes from every
        partition alike; otherwise all ranks would visit all partitions in turn.
        """
        order = np.arange(self.batch)
        if self.partitions > 1:
            order = order.reshape(self.partitions, -1, self.group).swapaxes(0, 1).ravel()
        held: list[int] = np.sort(order[rank_slice.held.start : rank_slice.held.stop]).tolist()
        return held[rank_slice.offset : rank_slice.offset + (len(rank_slice.slots) or self.group)]

    def _slots_per_rank(self, world_size: int) -> int:
        even_share = math.ceil(self.batch / (self.group * world_size)) * self.group
        if self.micro_batch is None or self.micro_batch >= min(even_share, self.batch):
            return even_share
        return self.micro_batch // self.group * self.group


@dataclass(frozen=True)
class Entry:
    """One member of the mix. The same source may be entered several times."""

    source: Source
    batch: int
    """Samples per step, over all ranks."""
    weight: Schedule | None = None
    """By default, its steps per epoch."""
    micro_batch: int | None = None
    group: int = 1
    pool: int | None = None
    partitions: int = 1
    every_step: bool = False
    """It stands outside the mix, and adds a batch to every step."""
    caches_gradients: bool = False
    """Its task has `first_pass` and `cached_pool`, so its pool may be of any size."""

    @property
    def stream(self) -> Stream:
        shuffle = getattr(self.source, "order", None)
        shuffle = shuffle if callable(shuffle) else None  # A source may have other uses for that name.
        return Stream(len(self.source), self.batch, self.weight, self.partitions, self.every_step, shuffle)

    @property
    def split(self) -> BatchSplit:
        return BatchSplit(
            self.batch, self.micro_batch, self.group, self.pool, self.partitions, self.caches_gradients
        )

    def problems(self, world_size: int) -> list[str]:
        for name in ("batch", "micro_batch", "group", "pool", "partitions"):
            if (size := getattr(self, name)) is not None and size < 1:
                return [f"{name} is {size}; make it 1 or more."]
        if self.weight is not None and not _is_schedule(self.weight):
            return [f"weight is {self.weight}; give a number of 0 or more, or such numbers by step from 0."]
        if self.every_step and self.weight is not None:
            return ["`every_step` leaves no use for a weight. Remove one of them."]
        if not len(self.source):
            return ["it has no samples."]
        if len(self.source) < self.partitions:
            return [f"partitions is {self.partitions}; lower it to the {len(self.source)} samples there are."]
        return self.split.problems(world_size)


@dataclass(frozen=True)
class MicroBatch:
    dataset: str
    data: Any
    rank_slice: RankSlice
    step: int
    """How many optimiser steps came before."""
    pool: Any = None
    """With gradient caching, what the task's `cached_pool` gave."""

    @property
    def is_filler(self) -> bool:
        """A rank left without slots gets a copy of other samples to run the same heads on, at weight 0."""
        return not self.rank_slice.slots


@dataclass(frozen=True)
class Step:
    batches: list[PlannedBatch]
    """The global batches: the mix's, then those of the entries that are in every step."""
    micro_batches: list[MicroBatch]
    bad: list[BadSample]
    """The samples on this rank that could not be read, and were replaced."""

    @property
    def number(self) -> int:
        return self.batches[0].step


class MetaLoader:
    """Interleaves datasets step by step. It keeps no state: to resume, start at a later step."""

    def __init__(
        self,
        entries: Mapping[str, Entry],
        *,
        seed: int = 0,
        order: Order = "weighted",
        temperature: Schedule = 1.0,
        rank: int = 0,
        world_size: int = 1,
        workers: int | Workers = 0,
        origin: Origin | None = None,
    ) -> None:
        problems = []
        if all(entry.every_step for entry in entries.values()):
            problems.append("A MetaLoader needs at least one entry without `every_step`.")
        if not 0 <= rank < world_size:
            problems.append(f"rank is {rank}; with world_size {world_size}, give 0 to {world_size - 1}.")
        if order not in get_args(Order):
            problems.append(f"order is {order!r}; choose from {', '.join(get_args(Order))}.")
        if not _is_schedule(temperature, above=0):
            problems.append("temperature must be above 0, or such numbers by step from 0.")
        problems = problems or [
            f"{name}: {text}" for name, entry in entries.items() for text in entry.problems(world_size)
        ]
        if problems:
            raise InputError(*problems)
        self.entries = entries
        streams = {name: entry.stream for name, entry in entries.items()}
        self.plan = StepPlan(streams, seed, order, temperature, origin)
        self._rank_slices = {
            name: entry.split.rank_slices(rank, world_size) for name, entry in entries.items()
        }
        self._slots = {
            name: [entry.split.planned_slots(rank_slice) for rank_slice in self._rank_slices[name]]
            for name, entry in entries.items()
        }
        self._workers = Workers(workers) if isinstance(workers, int) else workers

    def steps(self, start: int = 0, stop: int | None = None) -> Generator[Step, None, None]:
        """Steps `start` to `stop - 1`, or without end."""
        numbers = itertools.count(start) if stop is None else range(start, stop)
        steps, ahead = itertools.tee(map(self.plan.batches_at, numbers))
        sources = {name: entry.source for name, entry in self.entries.items()}
        jobs = self._jobs(itertools.chain.from_iterable(ahead))
        two_steps = 2 * max(map(len, self._rank_slices.values())) * (1 + len(self.plan.companions))
        with contextlib.closing(self._workers.read(sources, jobs, two_steps)) as results:
            for batches in steps:
                step = Step(batches, micro_batches=[], bad=[])
                for planned in batches:
                    for rank_slice, loaded in zip(self._rank_slices[planned.dataset], results, strict=False):
                        step.micro_batches.append(
                            MicroBatch(planned.dataset, loaded.data, rank_slice, planned.step)
                        )
                        step.bad.extend(loaded.bad if rank_slice.slots else ())
                yield step

    def keys(self, planned: PlannedBatch) -> list[str]:
        """The keys of a global batch, before any bad sample is replaced. Decodes nothing."""
        source = self.entries[planned.dataset].source
        return [source.key(index) for index in self.plan.indices(planned).tolist()]

    def watch_files(self, since_ns: int) -> None:
        """Has the sources that can do so notice files which were written after that time."""
        for entry in self.entries.values():
            if watch := getattr(entry.source, "watch", None):
                watch(since_ns)

    def _jobs(self, batches: Iterator[PlannedBatch]) -> Iterator[Job]:
        for planned in batches:
            for slots in self._slots[planned.dataset]:
                yield Job(
                    planned.dataset,
                    indices=self.plan.indices(planned, slots).tolist(),
                    positions=[planned.first + slot for slot in slots],
                    keys=(self.plan.seed, "sample", planned.dataset),
                    replace_bad=True,
                )


def _is_schedule(schedule: Schedule, above: float = -1) -> bool:
    by_step = schedule if isinstance(schedule, Mapping) else {0: schedule}
    return 0 in by_step and all(0 <= value < math.inf and value > above for value in by_step.values())
