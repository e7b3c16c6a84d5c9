"""Turns a vision encoder's output into the fusion encoder's video tokens."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F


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


def resampled(table: Tensor, rows: int) -> Tensor:
    """Linear interpolation along the first axis, as a product, whose backward pass is deterministic."""
    identity = torch.eye(len(table), device=table.device)
    weights = F.interpolate(identity[None], size=rows, mode="linear")[0]
    return torch.einsum("ij,i...->j...", weights, table)
