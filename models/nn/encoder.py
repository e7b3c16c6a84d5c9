"""What vision, text and fusion encoders have in common: repeated blocks, which can be recomputed."""

import logging
from functools import partial

from torch import nn
from torch.utils.checkpoint import checkpoint

from metaloom.models.nn.blocks import Block
from metaloom.torch_internals import BatchNorm

logger = logging.getLogger("metaloom")


class Encoder(nn.Module):
    def blocks(self) -> list[nn.Module]:
        """The repeated blocks, which are the units of sharding, compiling and activation checkpointing."""
        return []

    def stack(self) -> list[nn.Module]:
        """Those of the blocks that count as its layers."""
        return self.blocks()

    def layer_depths(self) -> dict[str, int]:
        """For `optimizer.layer_decay`: how many blocks lie above each parameter, counting its own."""
        stack = self.stack()
        depths = {
            value: len(stack) - number for number, block in enumerate(stack) for value in block.parameters()
        }
        found, depth = {}, len(stack) + 1 if stack else 0
        for name, value in self.named_parameters():
            depth = depths.get(value, 0 if depth == 1 else depth)
            found[name] = depth
        return found

    def checkpoint_activations(self) -> None:
        """Recomputes each block in the backward pass, instead of keeping what is inside it."""
        if any(isinstance(module, BatchNorm) for module in self.modules()):
            logger.warning("The encoder keeps its activations: a second pass would skew its BatchNorm.")
            return
        for block in self.blocks():
            if isinstance(block, Block):
                block.recompute = True
            elif "forward" not in vars(block):
                block.forward = partial(checkpoint, block.forward, use_reentrant=False)
