"""Spares DDP its wait for the device in a step that leaves some parameters idle.

DDP reads back from the device which parameters any rank has used, unless this rank has used them all. So idle
ones are given a gradient of zero, the same question goes round on the CPUs, and those gradients are dropped.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from metaloom.engine.distributed.ranks import Ranks
from metaloom.engine.task import Sums


class IdleParameters:
    def __init__(self, model: nn.Module, ranks: Ranks) -> None:
        self._parameters = [value for value in model.parameters() if value.requires_grad]
        self._group = ranks.group
        self._asked: tuple[Tensor, Any] | None = None

    def cover(self, sums: Sums) -> None:
        """For a step's last micro-batch. Makes one of its losses depend on every parameter."""
        losses = [figures for figures in sums.values() if figures["loss"].requires_grad]
        if not losses:
            return
        reached = _leaves([figures["loss"] for figures in losses])
        used = [value.grad is not None or value in reached for value in self._parameters]
        if idle := [value for value, is_used in zip(self._parameters, used, strict=True) if not is_used]:
            nothing = torch.cat([value.flatten()[:0] for value in idle]).sum()
            losses[0]["loss"] = losses[0]["loss"] + nothing.to(losses[0]["loss"].dtype)
        users = torch.tensor(used, dtype=torch.int32)
        self._asked = users, dist.all_reduce(users, group=self._group, async_op=True)

    def drop_gradients(self) -> None:
        """After that backward pass. With a gradient of zero, the optimiser would still move a parameter."""
        asked, self._asked = self._asked, None
        if asked:
            asked[1].wait()
            for value, users in zip(self._parameters, asked[0].tolist(), strict=True):
                if not users:
                    value.grad = None


def _leaves(outputs: list[Tensor]) -> set[Tensor]:
    waiting: list[Any] = [output.grad_fn for output in outputs if output.grad_fn]
    seen, leaves = set(waiting), {output for output in outputs if output.is_leaf}
    while waiting:
        node = waiting.pop()
        if not node.next_functions and hasattr(node, "variable"):
            leaves.add(node.variable)
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                waiting.append(earlier)
    return leaves
