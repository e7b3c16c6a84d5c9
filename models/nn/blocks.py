"""How the encoders' repeated blocks run: plainly, recomputed in the backward pass, or compiled."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

_SMALLEST_WORTH_FORGETTING = 2**18


class Block(nn.Module):
    recompute = False
    """Whether to keep only its inputs for the backward pass."""
    compiled = False
    """Whether training runs it compiled. Blocks of one class and shape share a graph."""

    def run(self, method: Callable[..., Tensor], *inputs: Any, **options: Any) -> Tensor:
        """Calls one of the class's own methods, which is the unit that gets compiled."""
        if not torch.is_grad_enabled():
            return method(self, *inputs, **options)
        if self.compiled:
            return _compiled(method, self.recompute)(self, *inputs, **options)
        return (_recomputed(method) if self.recompute else method)(self, *inputs, **options)


def compile_blocks(blocks: Iterable[nn.Module]) -> None:
    """A transformers model's blocks are compiled whole, for evaluation too."""
    for block in blocks:
        if isinstance(block, Block):
            block.compiled = True
        else:
            block.compile(dynamic=False)


@cache
def _compiled(method: Callable[..., Tensor], recompute: bool) -> Callable[..., Tensor]:
    # With the recomputation inside the graph, the backward pass never enters the compiler. On CUDA it runs in
    # a thread of its own, where the compiler has other settings and may not find the graph.
    return torch.compile(_recomputed(method) if recompute else method, fullgraph=True, dynamic=False)


def _recomputed(method: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *inputs, **options: checkpoint(method, *inputs, use_reentrant=False, **options)


def keeping_only_inputs(work: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """For cheap `work` that ends in a matrix product. On a CPU, the product's operand is made anew.

    The backward pass stops recomputing once it has that operand, so the product itself never runs twice.
    """
    if torch.compiler.is_compiling() or not (inputs[0].is_cpu and inputs[0].requires_grad):
        return work(*inputs)
    if inputs[0].numel() < _SMALLEST_WORTH_FORGETTING:
        return work(*inputs)
    return checkpoint(work, *inputs, use_reentrant=False, preserve_rng_state=False)  # type: ignore[no-any-return]
