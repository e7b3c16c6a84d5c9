"""The video-language model: a vision encoder, a text encoder, and the fusion and heads that a run needs."""

import math
from typing import cast

import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor, nn

from metaloom.engine.config.settings import Settings
from metaloom.engine.optim.freezing import is_frozen
from metaloom.models.nn.resizing import resampled
from metaloom.models.tasks.pretrain.model.fusion import FusionEncoder, summary_pairing
from metaloom.models.tasks.pretrain.model.heads import (
    ContrastHead,
    HeadShape,
    MatchHead,
    WordHead,
    build_head,
)
from metaloom.models.text.bert import initialise
from metaloom.models.text.registry import AnyTextShape
from metaloom.models.vision.frames import hide_patches, normalize
from metaloom.models.vision.registry import AnyVisionShape


class Heads(Settings):
    words: bool = False
    match: bool = False
    contrast: PositiveInt | None = None
    """The width of its embeddings."""
    visual: dict[str, HeadShape] = Field(default_factory=dict)
    """The heads that are one objective's own, by its name."""

    def names(self) -> set[str]:
        return {name for name in ("words", "match", "contrast") if getattr(self, name)} | set(self.visual)

    def joined_with(self, other: "Heads") -> "Heads":
        return Heads(
            words=self.words or other.words,
            match=self.match or other.match,
            contrast=other.contrast or self.contrast,
            visual=self.visual | other.visual,
        )


class Architecture(Settings):
    vision: AnyVisionShape
    text: AnyTextShape
    heads: Heads
    grid: PositiveInt
    """Patches on a side of the frames that the position table was made for."""
    frames: PositiveInt
    """Rows of the time table."""
    spare_positions: NonNegativeInt = 0
    """Rows of the position table beyond that grid, as VIOLETv2 weights have."""
    fusion: bool = True
    """Whether it has the fusion layers of `text`."""
    fusion_source: str | None = None
    """The pretrained model that they start from, if a later run needs them."""


class VideoLanguageModel(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        shape, heads = architecture.text, architecture.heads
        self.vision = architecture.vision.build()
        self.video_tokens = VideoTokens(
            self.vision.width,
            shape.width,
            architecture.grid,
            architecture.frames,
            architecture.spare_positions,
        )
        self.text = shape.build()
        self.fusion = FusionEncoder(shape, architecture.fusion)
        self.heads = nn.ModuleDict()
        if heads.words:
            self.heads["words"] = WordHead(shape)
        if heads.match:
            self.heads["match"] = MatchHead(shape)
        if heads.contrast:
            self.heads["contrast"] = ContrastHead(shape, heads.contrast)
        self.text.initialise()
        self.fusion.apply(initialise)
        self.heads.apply(initialise)
        self.heads.update(
            {name: build_head(head, shape.width) for name, head in sorted(heads.visual.items())}
        )

    @property
    def contrast(self) -> ContrastHead:
        return cast(ContrastHead, self.heads["contrast"])

    def checkpoint_activations(self) -> None:
        for encoder in (self.vision, self.text, self.fusion):
            if not is_frozen(encoder):
                encoder.checkpoint_activations()

    def blocks(self) -> list[nn.Module]:
        # The first fusion layer's projections are used outside its own forward call.
        return [*self.vision.blocks(), *self.text.blocks(), *self.fusion.blocks()[1:]]

    def encode_video(self, visual: Tensor, patch_mask: Tensor | None = None) -> Tensor:
        """uint8 frames [B, T, H, W, 3], or the vision encoder's cached output -> [B, T, 1 + h*w, D]."""
        if visual.dtype == torch.uint8:
            frames = normalize(visual)
            visual = self.vision(frames if patch_mask is None else hide_patches(frames, patch_mask))
        return self.video_tokens(visual.float(), self.vision.has_summary)  # type: ignore[no-any-return]

    def match(
        self, video: Tensor, text: Tensor, attention_mask: Tensor, videos: Tensor, texts: Tensor
    ) -> Tensor:
        """The matching head's raw output [P] for pairs of a row of `video` and a row of `text`."""
        fused = self.fusion(
            self.fusion.inputs(video, text, attention_mask), summary_pairing(video, videos, texts)
        )
        return self.heads["match"](fused[:, 0])  # type: ignore[no-any-return]


class VideoTokens(nn.Module):
    def __init__(self, feature_width: int, width: int, grid: int, frames: int, spare_positions: int) -> None:
        super().__init__()
        self._grid, self._has_spares = grid, spare_positions > 0
        self.project = nn.Linear(feature_width, width) if feature_width != width else nn.Identity()
        self.summary = nn.Parameter(0.02 * torch.randn(width))
        self.positions = nn.Parameter(0.02 * torch.randn(1 + grid**2 + spare_positions, width))
        self.times = nn.Parameter(0.02 * torch.randn(frames, width))
        self.norm = nn.LayerNorm(width)

    def forward(self, features: Tensor, has_summary: bool) -> Tensor:
        """[B, T, 1 + h*w, C] -> [B, T, 1 + h*w, D]."""
        tokens = self.project(features)
        summary = self.summary + tokens[:, :, :1] * has_summary
        tokens = torch.cat([summary, tokens[:, :, 1:]], dim=2)
        frames, length = tokens.shape[1:3]
        times = self.times[:frames] if frames <= len(self.times) else resampled(self.times, frames)
        return self.norm(tokens + self._positions(length) + times[:, None])  # type: ignore[no-any-return]

    def _positions(self, length: int) -> Tensor:
        """VIOLETv2 weights take their table's leading rows at any size; otherwise the grid is resized."""
        side = math.isqrt(length - 1)
        if side == self._grid or (self._has_spares and length <= len(self.positions)):
            return self.positions[:length]
        grid = self.positions[1 : 1 + self._grid**2].unflatten(0, (self._grid, self._grid))
        grid = resampled(resampled(grid, side).transpose(0, 1), side).transpose(0, 1)
        return torch.cat([self.positions[:1], grid.flatten(0, 1)])
