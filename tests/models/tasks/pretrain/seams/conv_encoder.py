"""A whole vision encoder: one convolution, for a `pretrained` folder whose config.json asks for it."""

from typing import Literal

import torch

from metaloom.models.pretrained.hub import read_config
from metaloom.models.vision.encoder import VisionEncoder, VisionShape


class ConvShape(VisionShape):
    kind: Literal["conv"] = "conv"
    stride: int

    @classmethod
    def from_config(cls, config):
        values = read_config(config.pretrained) if config.pretrained else {}
        return cls(stride=values["stride"]) if values.get("model_type") == "conv" else None

    @property
    def patch(self):
        return self.stride

    def build(self):
        return ConvEncoder(self.stride)


class ConvEncoder(VisionEncoder):
    width, has_summary = 12, True

    def __init__(self, stride):
        super().__init__()
        self.embed = torch.nn.Conv2d(3, self.width, stride, stride)

    def forward(self, frames):
        patches = self.embed(frames.flatten(0, 1)).flatten(2).mT.unflatten(0, frames.shape[:2])
        return torch.cat([patches.mean(2, keepdim=True), patches], dim=2)
