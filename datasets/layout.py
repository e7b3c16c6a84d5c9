"""How the slots of a global batch are shared out among ranks and micro-batches."""

import math
from dataclasses import dataclass

import numpy as np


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
    partitions: int = 1
    """The batch is this many equal parts, and a rank should keep to as few of them as it can."""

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

    def planned_slots(self, share: Share) -> list[int]:
        """The plan's slots that fill a share. A share without any borrows the first group held.

        They are the share's own, unless partitions meet accumulation. Then each round takes from every
        partition alike; otherwise all ranks would visit all partitions in turn.
        """
        order = np.arange(self.batch)
        if self.partitions > 1:
            order = order.reshape(self.partitions, -1, self.group).swapaxes(0, 1).ravel()
        held: list[int] = np.sort(order[share.held.start : share.held.stop]).tolist()
        return held[share.offset : share.offset + (len(share.slots) or self.group)]

    def _slots_per_rank(self, world_size: int) -> int:
        even_share = math.ceil(self.batch / (self.group * world_size)) * self.group
        if self.micro_batch is None or self.micro_batch >= min(even_share, self.batch):
            return even_share
        return self.micro_batch // self.group * self.group
