"""The simplest visual target: the hidden pixels themselves."""

import torch
from torch import Tensor

from metaloom.models.tasks.pretrain.objectives.targets.base import HeadShape, VisualTarget
from metaloom.models.vision.frames import PATCH, denormalize, patches_at


class PixelTarget(VisualTarget):
    """Normalised pixels in (channel, row, column) order."""

    head = HeadShape(kind="linear", outputs=3 * PATCH * PATCH)

    def targets(self, frames: Tensor, where: Tensor) -> Tensor:
        return patches_at(frames, where).flatten(1).float()

    def pictures(self, prediction: Tensor, target: Tensor) -> Tensor:
        return denormalize(torch.stack([prediction, target]).unflatten(-1, (3, PATCH, PATCH))).movedim(-3, -1)
