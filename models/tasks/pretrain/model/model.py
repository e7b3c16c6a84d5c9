"""The video-language model: a vision encoder, a text encoder, and the fusion and heads that a run needs."""

import math
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from metaloom.datasets.video_text.batch import Texts
from metaloom.engine.optim.freezing import is_frozen
from metaloom.models.nn.encoder import Encoder
from metaloom.models.nn.resizing import resampled
from metaloom.models.tasks.pretrain.model.architecture import Architecture
from metaloom.models.tasks.pretrain.model.fusion import FusionEncoder, FusionInputs, summary_pairing
from metaloom.models.tasks.pretrain.model.heads import (
    ContrastHead,
    LateMatchHead,
    MatchHead,
    WordHead,
    build_head,
)
from metaloom.models.text.bert import initialise
from metaloom.models.text.tower import CachedTexts, TextTower
from metaloom.models.vision.frames import hide_patches, normalize


class VideoLanguageModel(nn.Module):
    """Towers make their own embeddings. Beside them, `text` and `video_tokens` serve fusion alone."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        shape, heads = architecture.text, architecture.heads
        self.vision = architecture.vision.build()
        self.text_tower = TextTower(architecture.text_tower) if architecture.text_tower else None
        if shape:
            tables = architecture.grid, architecture.frames, architecture.spare_positions
            self.video_tokens = VideoTokens(self.vision.width, shape.width, *tables)
            self.text = shape.build()
        self.fusion = FusionEncoder(shape, architecture.fusion)
        self.heads = nn.ModuleDict()
        if shape and heads.words:
            self.heads["words"] = WordHead(shape)
        if shape and heads.match:
            self.heads["match"] = MatchHead(shape)
        if heads.contrast:
            self.heads["contrast"] = self._contrast_head(heads.contrast)
        if shape:
            self.text.initialise()
        self.fusion.apply(initialise)
        self.heads.apply(initialise)
        if shape and heads.late_match:
            self.heads["late_match"] = LateMatchHead(shape.width, heads.late_match)
        for name, head in sorted(heads.visual.items()):
            self.heads[name] = build_head(head, shape.width if shape and head.is_fused else self.vision.width)

    def _contrast_head(self, width: int) -> ContrastHead:
        shape, tower, has_bias = (
            self.architecture.text,
            self.architecture.text_tower,
            self.architecture.heads.contrast_bias,
        )
        if tower is None:
            assert shape
            return ContrastHead(
                nn.Linear(2 * shape.width, width), nn.Linear(shape.width, width), shape.dropout, has_bias
            )
        if tower.family == "Siglip":  # Its towers end in their projections.
            return ContrastHead(nn.Identity(), nn.Identity(), 0, has_bias)
        video, text = (
            nn.Linear(inputs, width, bias=False)
            for inputs in (self.vision.width, tower.config["hidden_size"])
        )
        return ContrastHead(video, text, 0, has_bias)

    @property
    def contrast(self) -> ContrastHead:
        return cast(ContrastHead, self.heads["contrast"])

    def checkpoint_activations(self) -> None:
        for encoder in self._encoders():
            if not is_frozen(encoder):
                encoder.checkpoint_activations()

    def blocks(self) -> list[nn.Module]:
        # The first fusion layer's projections are used outside its own forward call.
        first = self.fusion.blocks()[:1]
        return [block for encoder in self._encoders() for block in encoder.blocks() if block not in first]

    def encode_video(
        self, visual: Tensor, patch_mask: Tensor | None = None, kept: Tensor | None = None
    ) -> Tensor:
        """uint8 frames [B, T, H, W, 3], or a feature cache's rows -> [B, T, 1 + h*w, width].

        `patch_mask` hides patches. With `kept`, a vision tower computes only those.
        """
        only = () if kept is None else (kept,)
        if visual.dtype != torch.uint8:
            features = self.vision.from_cached(visual.float(), *only)
        else:
            frames = normalize(visual) if patch_mask is None else hide_patches(normalize(visual), patch_mask)
            features = self.vision(frames, *only)
        return features if self.text_tower else self._video_tokens(features)

    def embed_video(self, video: Tensor) -> Tensor:
        """What `encode_video` gave -> unit vectors [B, E]."""
        if self.text_tower:
            return F.normalize(self.contrast.embed_video(video[:, :, 0]).mean(1))
        return self.contrast.embed_video(
            torch.cat([video[:, :, 0].mean(1), video[:, :, 1:].mean((1, 2))], dim=1)
        )

    def embed_text(
        self, texts: Texts, tokens: Tensor | None = None, cached: CachedTexts | None = None
    ) -> Tensor:
        """Unit vectors [N, E]. `tokens` is what `text` makes of them, where the caller has that."""
        if self.text_tower:
            pooled = self.text_tower(texts.tower, cached) if cached else self.text_tower(texts.tower)
            return self.contrast.embed_text(pooled)
        tokens = self.text(texts) if tokens is None else tokens
        return self.contrast.embed_text(tokens.sum(1) / texts.present.sum(1, keepdim=True))

    def fusion_inputs(self, video: Tensor, text: Tensor, attention_mask: Tensor) -> FusionInputs:
        return self.fusion.inputs(
            self._video_tokens(video) if self.text_tower else video, text, attention_mask
        )

    def match(self, video: Tensor, texts: Texts, video_rows: Tensor, text_rows: Tensor) -> Tensor:
        """The matching heads' raw output [P] for pairs of a row of `video` and a row of `texts`."""
        text, scores = self.text(texts), []
        if "match" in self.heads:
            inputs = self.fusion_inputs(video, text, texts.present)
            fused = self.fusion(inputs, summary_pairing(video, video_rows, text_rows))
            scores.append(self.heads["match"](fused[:, 0]))
        if "late_match" in self.heads:
            scores.append(self.heads["late_match"](video, text, texts.present, video_rows, text_rows))
        return torch.stack(scores).sum(0)

    def _video_tokens(self, features: Tensor) -> Tensor:
        return self.video_tokens(features.float(), self.vision.has_summary)  # type: ignore[no-any-return]

    def _encoders(self) -> list[Encoder]:
        return [part for part in self.children() if isinstance(part, Encoder)]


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
