"""Masked visual modelling: predict at each hidden patch what a frozen target makes of the whole frames."""

import torch
from einops import rearrange
from torch import Tensor

from metaloom.datasets.video_text.batch import VideoTextBatch
from metaloom.datasets.video_text.tokenizer import Tokenizer
from metaloom.engine.optim.freezing import freeze
from metaloom.errors import InputError
from metaloom.models.nn.functional import first_true
from metaloom.models.tasks.pretrain.model.heads import HeadShape
from metaloom.models.tasks.pretrain.objectives.base import (
    Fusion,
    Illustration,
    MaskConfig,
    Needs,
    Objective,
    Output,
)
from metaloom.models.tasks.pretrain.objectives.forward import Activations, ForwardPass
from metaloom.models.tasks.pretrain.objectives.targets.base import CELL, TargetsConfig, VisualTarget
from metaloom.models.vision.frames import resize


class MaskedPatches(Objective):
    is_illustrated = True

    def __init__(self, name: str, target: type[VisualTarget]) -> None:
        super().__init__(name)
        self._target, self.figures, self.target_settings = target, target.figures, target.settings
        self.needs = Needs(text=None, masked_patches=True, fusion="own pair", frames=target.span)

    def fusion(self, towers: bool) -> Fusion | None:
        return None if towers else self.needs.fusion

    def problems(self, frames: int, masks: MaskConfig) -> list[str]:
        problems, name = [], f"`{self.name}`"
        if self.needs.frames > frames:
            problems.append(f"{name} compares adjacent frames. Use it on videos, with `frames` of 2 or more.")
        if self.needs.frames > 1 and "attended" in masks.kinds:
            problems.append(f"{name} cannot count its targets under attended masks. Change `masks.kinds`.")
        return problems

    def teacher_problems(self, config: TargetsConfig) -> list[str]:
        try:
            self._target.check(config)
        except InputError as error:
            return [f"{self.name}: {problem}" for problem in error.problems]
        return []

    def load_teacher(self, config: TargetsConfig, patch: int) -> VisualTarget:
        """On the CPU. It leaves torch's random state as it was."""
        if problems := self.teacher_problems(config):
            raise InputError(*problems)
        with torch.random.fork_rng(devices=[]):
            teacher = self._target(config, patch + -patch % CELL)
        freeze(teacher)
        return teacher

    def head_shape(self, teacher: VisualTarget | None) -> HeadShape:
        return teacher.head if teacher else HeadShape(kind=self._target.head_kind, outputs=1)

    def count(self, batch: VideoTextBatch, forward: ForwardPass) -> int:
        return batch.counts.patch_pairs if self.needs.frames == 2 else batch.counts.patches

    def output(self, activations: Activations) -> Output:
        batch, tokens = activations.batch, activations.patches
        teacher, mask = activations.forward.teachers[self.name], self._predicted(batch)
        if self.needs.frames == 2:
            tokens = torch.cat([tokens[:, :-1], tokens[:, 1:]], dim=-1)
        places = first_true(mask.flatten(), self.count(batch, activations.forward))
        where = _unravel(places, mask.shape)
        with torch.no_grad():
            targets = teacher.targets(_at_scale(activations.frames, mask, teacher.patch), where)
        prediction = activations.model.heads[self.head](tokens.flatten(0, 2).index_select(0, places))
        return Output(prediction, targets, where[:, 0], teacher.compare)

    def illustrate(self, activations: Activations, output: Output, tokenizer: Tokenizer) -> Illustration:
        batch, teacher = activations.batch, activations.forward.teachers[self.name]
        mask = self._predicted(batch).cpu()
        frames = _at_scale(batch.visual.cpu().movedim(-1, 2) / 255, mask, teacher.patch).movedim(2, -1)
        views = {"masked": _pasted(frames, batch.patch_mask.cpu(), torch.tensor(0.5))}
        if mask.any():
            drawn = teacher.pictures(output.prediction.float(), output.target)
            for label, patches in zip(("predicted", "true"), drawn, strict=True):
                views[f"{self.name}, {label}"] = _pasted(0.75 + frames / 4, mask, patches.cpu())
        return Illustration(frames=views)

    def _predicted(self, batch: VideoTextBatch) -> Tensor:
        """[B, T, h, w]; for a target of two frames [B, T - 1, h, w], true where either is hidden."""
        mask = batch.patch_mask
        return mask[:, :-1] | mask[:, 1:] if self.needs.frames == 2 else mask


def _at_scale(frames: Tensor, mask: Tensor, patch: int) -> Tensor:
    """A target's patch holds whole cells, so frames [B, T, 3, H, W] with patches of 14 px grow a little."""
    rows, columns = mask.shape[2:]
    return resize(frames.flatten(0, 1), (rows * patch, columns * patch)).unflatten(0, frames.shape[:2])  # type: ignore[no-any-return]


def _pasted(frames: Tensor, mask: Tensor, patches: Tensor) -> Tensor:
    """Frames [B, T, H, W, 3] with `patches` [N, side, side, 3] where `mask` [B, T or fewer, h, w] is true."""
    count, rows, columns = mask.shape[1:]
    grid = rearrange(frames[:, :count], "b t (h y) (w x) c -> b t h w y x c", h=rows, w=columns).clone()
    grid[mask] = patches
    return rearrange(grid, "b t h w y x c -> b t (h y) (w x) c")


def _unravel(places: Tensor, shape: torch.Size) -> Tensor:
    """[N] -> [N, len(shape)]. torch.unravel_index would copy the shape to the device."""
    return torch.stack([places // shape[axis + 1 :].numel() % size for axis, size in enumerate(shape)], dim=1)
