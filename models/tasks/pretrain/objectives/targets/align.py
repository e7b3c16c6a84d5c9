"""A frozen teacher's last layers as the target for the patches that a tower keeps (Li et al., UMT, 2023)."""

import torch
from torch import Tensor
from torch.nn import functional as F

from metaloom.errors import InputError
from metaloom.models.tasks.pretrain.model.heads import HeadShape
from metaloom.models.tasks.pretrain.objectives.targets.base import TargetsConfig, VisualTarget
from metaloom.models.tasks.pretrain.objectives.targets.feature import load_image_teacher
from metaloom.models.vision.image_model import ImageModelShape


class AlignTarget(VisualTarget):
    """Unit vectors [N, layers, the teacher's width], under 2 - 2 cos."""

    settings, head_kind = "align", "layers"

    def __init__(self, config: TargetsConfig, patch: int) -> None:
        super().__init__(config, patch)
        name, self.layers = config.align.teacher, config.align.layers
        assert name is not None
        self.teacher = load_image_teacher(name, config.align.subdivide, patch)
        self.outputs = self.teacher.width
        alike = (
            self.teacher.eval().last_layers(torch.zeros(1, 1, 3, 2 * patch, 2 * patch), self.layers).shape[3]
        )
        if alike < self.layers:
            raise InputError(
                f"targets.align.layers: {name} ends in {alike} layer(s) of one shape. Lower it to that."
            )

    @property
    def head(self) -> HeadShape:
        return HeadShape(kind=self.head_kind, outputs=self.outputs, span=self.layers)

    @classmethod
    def check(cls, config: TargetsConfig) -> None:
        if config.align.teacher is None:
            raise InputError("it has no teacher. Set targets.align.teacher, say to facebook/dinov2-small.")
        ImageModelShape.read(config.align.teacher, config.align.subdivide)

    def targets(self, frames: Tensor, where: Tensor) -> Tensor:
        sample, frame, row, column = where.unbind(1)
        layers = self.teacher.last_layers(frames, self.layers)
        features = layers[sample, frame, row * (frames.shape[-1] // self.patch) + column].float()
        return F.normalize(F.layer_norm(features, features.shape[-1:]), dim=-1)

    def compare(self, prediction: Tensor, target: Tensor) -> dict[str, Tensor]:
        return {"loss": (2 - 2 * (F.normalize(prediction.float(), dim=-1) * target).sum(-1)).mean(1).sum()}
