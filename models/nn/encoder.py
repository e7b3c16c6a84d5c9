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
