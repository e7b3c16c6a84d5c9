"""Masked visual modelling, at the patches that were hidden or at those that were kept."""

from abc import abstractmethod
from collections.abc import Sequence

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
from metaloom.models.vision.frames import patch_grid, resize


class TaughtPatches(Objective):
    """Its head predicts at some patches what a frozen target makes of the whole frames."""

    def __init__(self, name: str, target: type[VisualTarget]) -> None:
        super().__init__(name)
        self._target, self.figures, self.target_settings = target, target.figures, target.settings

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

    def targets(self, forward: ForwardPass, frames: Tensor, where: Tensor) -> Tensor:
        teacher = forward.teachers[self.name]
        with torch.no_grad():
            return teacher.targets(_at_scale(frames, patch_grid(frames, forward.patch), teacher.patch), where)

    @abstractmethod
    def predict(self, activations: Activations) -> tuple[Tensor, Tensor]:
        """A row for each patch, and where those are, [N, 4]: sample, frame, row, column."""

    def output(self, activations: Activations) -> Output:
        forward, (prediction, where) = activations.forward, self.predict(activations)
        targets = self.targets(forward, activations.frames, where)
        return Output(prediction, targets, where[:, 0], forward.teachers[self.name].compare)


class KeptPatches(TaughtPatches):
    """Those that a tower does not drop. It shares `vtc`'s pass, so it costs little but its teacher."""

    needs = Needs(text=None, kept_patches=True)

    def count(self, batch: VideoTextBatch, forward: ForwardPass) -> int:
        clips, frames, rows, columns = batch.patch_mask.shape
        kept = forward.kept(batch)
        return clips * frames * (rows * columns if kept is None else kept.shape[1])

    def predict(self, activations: Activations) -> tuple[Tensor, Tensor]:
        batch, layers = activations.batch, activations.last_layers
        shape, kept = batch.patch_mask.shape, activations.forward.kept(batch)
        places = torch.arange(shape.numel(), device=layers.device).view(*shape[:2], -1)
        if kept is not None:
            places = places[:, :, :1] + kept[:, None]
        return activations.model.heads[self.head](layers.flatten(0, 2)), _unravel(places.flatten(), shape)


class MaskedPatches(TaughtPatches):
    is_illustrated = True

    def __init__(self, name: str, target: type[VisualTarget]) -> None:
        super().__init__(name, target)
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

    def count(self, batch: VideoTextBatch, forward: ForwardPass) -> int:
        return batch.counts.patch_pairs if self.needs.frames == 2 else batch.counts.patches

    def predict(self, activations: Activations) -> tuple[Tensor, Tensor]:
        batch, tokens = activations.batch, activations.patches
        mask = self._predicted(batch)
        if self.needs.frames == 2:
            tokens = torch.cat([tokens[:, :-1], tokens[:, 1:]], dim=-1)
        places = first_true(mask.flatten(), self.count(batch, activations.forward))
        prediction = activations.model.heads[self.head](tokens.flatten(0, 2).index_select(0, places))
        return prediction, _unravel(places, mask.shape)

    def illustrate(self, activations: Activations, output: Output, tokenizer: Tokenizer) -> Illustration:
        batch, teacher = activations.batch, activations.forward.teachers[self.name]
        mask = self._predicted(batch).cpu()
        frames = _at_scale(batch.visual.cpu().movedim(-1, 2) / 255, mask.shape[2:], teacher.patch).movedim(
            2, -1
        )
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


def _at_scale(frames: Tensor, grid: Sequence[int], patch: int) -> Tensor:
    """A target's patch holds whole cells, so frames [B, T, 3, H, W] with patches of 14 px grow a little."""
    rows, columns = grid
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
