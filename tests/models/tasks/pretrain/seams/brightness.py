"""A whole objective: predict how bright a clip is from its fused [CLS] token."""

import torch

from metaloom.models.tasks.pretrain.model.heads import HeadShape
from metaloom.models.tasks.pretrain.objectives.base import Needs, Objective, Output


class Brightness(Objective):
    needs = Needs(text=None, fusion="own pair")
    figures = ("loss",)

    def head_shape(self, teacher):
        return HeadShape(kind="linear", outputs=1)

    def count(self, batch, forward):
        return len(batch.visual)

    def output(self, activations):
        prediction = activations.model.heads[self.head](activations.words[:, 0])[:, 0]
        target = activations.batch.visual.flatten(1).float().mean(1) / 255
        return Output(prediction, target, torch.arange(len(target)), squared_error)


def squared_error(prediction, target):
    return {"loss": (prediction - target).square().sum()}
