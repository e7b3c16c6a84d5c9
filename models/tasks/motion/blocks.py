"""Graph convolution over joints, then convolution over time.

Features are [2, N, 22, C]: learners and experts, the frames of all clips end to end, joints, channels.
Nothing is padded, so there is nothing for BatchNorm or pooling to see but real frames.
"""

import torch
from torch import Tensor, nn

from metaloom.models.tasks.motion.skeleton import skeleton_graphs

LEARNED_GRAPHS = 4
_REACH = 4
"""Frames on each side that the temporal convolution reads."""


def normalised(norm: nn.BatchNorm1d, values: Tensor) -> Tensor:
    """BatchNorm of the last axis, over all the others."""
    rows: Tensor = norm(values.reshape(-1, values.shape[-1]))
    return rows.view(values.shape)


class PairedDropout(nn.Module):
    """Drops the same units of a learner and its expert, so that their difference is not noise."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def forward(self, pair: Tensor) -> Tensor:
        if not self.training or not self.rate:
            return pair
        return pair * nn.functional.dropout(torch.ones_like(pair[:1]), self.rate)


class Timeline:
    """Where each frame stands when the clips are laid out with gaps that a convolution cannot cross."""

    def __init__(self, lengths: list[int], device: torch.device) -> None:
        clips = torch.repeat_interleave(torch.tensor(lengths))
        self.clips = clips.to(device)
        """[N]: each frame's clip."""
        self._places = (torch.arange(len(clips)) + _REACH * clips).to(device)
        self._span = len(clips) + _REACH * (len(lengths) - 1)

    def convolve(self, convolution: nn.Module, values: Tensor) -> Tensor:
        spaced = values.new_zeros(len(values), self._span, *values.shape[2:])
        spaced = spaced.index_copy(1, self._places, values)
        result: Tensor = convolution(spaced.movedim(-1, 1))
        return result.movedim(1, -1).index_select(1, self._places)


class GraphBlock(nn.Module):
    fixed_graphs: Tensor

    def __init__(
        self, inputs: int, width: int, dropout: float, *, is_first: bool = False, is_global: bool = False
    ) -> None:
        """A global block is handed its graphs. The others weigh the skeleton's links."""
        super().__init__()
        if not is_global:
            self.register_buffer("fixed_graphs", skeleton_graphs(), persistent=False)
            self.importance = nn.Parameter(torch.ones_like(self.fixed_graphs))
        self.spatial = nn.Linear(inputs, width * (LEARNED_GRAPHS if is_global else len(self.fixed_graphs)))
        self.spatial_norm = nn.BatchNorm1d(width)
        self.temporal = nn.Conv2d(width, width, (2 * _REACH + 1, 1), padding=(_REACH, 0), bias=False)
        self.temporal_norm = nn.BatchNorm1d(width)
        self.dropout = PairedDropout(0 if is_first else dropout)
        self._is_first, self._widens = is_first, not is_first and inputs != width
        if self._widens:
            self.shortcut, self.shortcut_norm = nn.Linear(inputs, width, bias=False), nn.BatchNorm1d(width)

    def forward(self, values: Tensor, timeline: Timeline, graphs: Tensor | None = None) -> Tensor:
        """`graphs` is [2, N, K, from, to]."""
        graphs = self.fixed_graphs * self.importance if graphs is None else graphs
        # One product sums over both the source joint and the graph: [to, from * K] by [from * K, C].
        links = graphs.transpose(-1, -3).flatten(-2).expand(*values.shape[:2], -1, -1)
        mixed = links @ self.spatial(values).reshape(*values.shape[:2], links.shape[-1], -1)
        mixed = timeline.convolve(self.temporal, normalised(self.spatial_norm, mixed).relu())
        output: Tensor = self.dropout(normalised(self.temporal_norm, mixed)).relu()
        if self._is_first:
            return output
        return output + (normalised(self.shortcut_norm, self.shortcut(values)) if self._widens else values)
