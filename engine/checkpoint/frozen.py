"""Tensors that do not change are written once in a job, and hard-linked into its later checkpoints."""

from pathlib import Path

import torch
from torch import Tensor

from metaloom.datasets.files import atomic
from metaloom.engine.checkpoint import tensor_store
from metaloom.engine.checkpoint.format import FROZEN, checksums
from metaloom.engine.distributed.ranks import Ranks, own_shard

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class FrozenFiles:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._digests: dict[str, int] = {}
        self._checksums: dict[str, int] = {}

    def place(self, tensors: dict[str, Tensor], draft: Path, previous: Path | None) -> dict[str, int]:
        """Puts them into the draft of a checkpoint, and returns their files' checksums."""
        if not tensors:
            return {}
        # A task may change a parameter that has no gradient, as a momentum encoder's are changed.
        digests = {name: _digest(value) for name, value in tensors.items()}
        is_same = all(self._ranks.gather(digests == self._digests))
        if not (is_same and previous and self._link(previous, draft)):
            tensor_store.start_writing(tensors, draft / FROZEN, self._ranks, copy=False)()
            names = self._ranks.on_first(lambda: [f"{FROZEN}/{p.name}" for p in (draft / FROZEN).iterdir()])
            self._digests, self._checksums = digests, checksums(draft, names, self._ranks)
        return self._checksums

    def _link(self, previous: Path, draft: Path) -> bool:
        """False if the files have been damaged or removed, or the file system has no links."""

        def link() -> bool:
            (draft / FROZEN).mkdir(parents=True)
            try:
                for name in self._checksums:
                    (draft / name).hardlink_to(previous / name)
            except OSError:
                atomic.discard(draft / FROZEN)  # Or writing would go through the links that were made.
                return False
            return True

        is_whole = checksums(previous, list(self._checksums), self._ranks) == self._checksums
        return is_whole and self._ranks.on_first(link)


def _digest(tensor: Tensor) -> int:
    """The sum of its bits as integers, which needs no copy on any device."""
    integer = _INTEGERS[tensor.element_size()]
    return int(own_shard(tensor.detach()).view(integer).sum(dtype=integer))
