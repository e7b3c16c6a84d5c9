"""How the slots of a global batch are shared out among ranks and micro-batches."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Share:
    """The slots of one micro-batch, which may be none, among those that all ranks hold at that moment."""

    slots: range
    held: range

    @property
    def offset(self) -> int:
        """Where its slots start among those held."""
        return self.slots.start - self.held.start if self.slots else 0


@dataclass(frozen=True)
class Layout:
    batch: int
    micro_batch: int | None = None
    """The most slots that a rank takes at once."""
    group: int = 1
    """Runs of this many slots are never split, because they supply each other's negatives."""
    pool: int | None = None
    """Runs of this many slots may be split over ranks, but not over time."""

    def problems(self, world_size: int) -> list[str]:
        group, pool = min(self.group, self.batch), min(self.pool or 1, self.batch)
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
        if pool > capacity:
            return [
                f"the contrastive pool of {pool} is more than the {capacity} samples that {world_size} "
                f"rank(s) hold at once. Set contrastive_pool to {capacity} or less, raise micro_batch, "
                "or add ranks."
            ]
        return []

    def shares(self, rank: int, world_size: int) -> list[Share]:
        """A rank's micro-batches. Every rank has as many, so that their collectives line up."""
        per_rank = self._slots_per_rank(world_size)
        at_once = per_rank * world_size
        if self.pool and at_once < self.batch:
            at_once -= at_once % self.pool
        starts = range(0, self.batch, at_once)
        rounds = [range(start, min(start + at_once, self.batch)) for start in starts]
        return [Share(held[rank * per_rank : (rank + 1) * per_rank], held) for held in rounds]

    def _slots_per_rank(self, world_size: int) -> int:
        even_share = math.ceil(self.batch / (self.group * world_size)) * self.group
        if self.micro_batch is None or self.micro_batch >= min(even_share, self.batch):
            return even_share
        return self.micro_batch // self.group * self.group
