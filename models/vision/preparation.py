"""Frames as a pretrained model wants them: at its size, and normalised by its own mean and deviation."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from metaloom.models.pretrained.hub import Colour
from metaloom.models.vision.frames import MEAN, STD


class Preparation(nn.Module):
    gain: Tensor
    offset: Tensor

    def __init__(self, mean: Colour, std: Colour) -> None:
        super().__init__()
        ours_mean, ours_std, theirs_mean, theirs_std = torch.tensor([MEAN, STD, mean, std])[..., None, None]
        self.register_buffer("gain", ours_std / theirs_std, persistent=False)
        self.register_buffer("offset", (ours_mean - theirs_mean) / theirs_std, persistent=False)

    def forward(self, images: Tensor, size: tuple[int, int]) -> Tensor:
        """Normalised [N, 3, H, W] -> [N, 3, *size], in the same type."""
        return torch.addcmul(self.offset, resize(images.float(), size), self.gain).to(images.dtype)


def resize(images: Tensor, size: tuple[int, int]) -> Tensor:
    """float32 [N, C, H, W] -> [N, C, *size]."""
    if images.shape[-2:] == size:
        return images
    return F.interpolate(images, size, mode="bilinear", antialias=True)
