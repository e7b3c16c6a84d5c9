"""What the rest of the model needs from a vision encoder."""

from abc import ABC, abstractmethod

from torch import Tensor, nn


class VisionEncoder(nn.Module, ABC):
    """Turns frames into one token per 32 px patch, behind one token that sums up the frame."""

    width: int
    has_summary: bool
    """Whether token 0 of each frame means anything. Without a summary it is all zeros."""

    @abstractmethod
    def forward(self, frames: Tensor) -> Tensor:
        """Normalised [B, T, 3, H, W] -> [B, T, 1 + h*w, width]: the summary, then the patches row by row."""

    @abstractmethod
    def blocks(self) -> list[nn.Module]:
        """The repeated blocks. Each is entered only through `__call__`, so it can be sharded on its own."""

    @abstractmethod
    def set_activation_checkpointing(self, on: bool) -> None:
        """Recompute each block's activations in the backward pass instead of keeping them."""
