"""The graph encoder: a trunk, a local branch, the attention that it yields, and a global branch.

Each block is a graph convolution over the 22 joints of SMPL and HumanML3D, then a convolution over time.
Features are [2, N, 22, C]: learners and experts, the frames of all clips end to end, joints, channels.
Nothing is padded, so there is nothing for BatchNorm or pooling to see but real frames.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor, nn

from metaloom.models.tasks.motion.data import JOINTS

PARENTS = (0, 0, 0, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 9, 9, 12, 13, 14, 16, 17, 18, 19)
"""The root stands as its own parent."""

_HOPS = 3
_CHANNELS = 6
LEARNED_GRAPHS = 4
_REACH = 4
"""Frames on each side that the temporal convolution reads."""


def with_bones(joints: Tensor) -> Tensor:
    """[..., 22, 3] to [..., 22, 6]. A bone is the parent minus the child."""
    return torch.cat([joints, joints[..., list(PARENTS), :] - joints], dim=-1)


def skeleton_graphs() -> Tensor:
    """[7, from, to]: self-links, then for each hop count those that lead no deeper, and those that do."""
    hops = torch.zeros(len(PARENTS), len(PARENTS))
    for joint, parent in enumerate(PARENTS):  # Parents come first, and the only way to a joint is by its own.
        hops[joint, :joint] = hops[:joint, joint] = hops[parent, :joint] + 1
    weights = (hops <= _HOPS) / (hops <= _HOPS).sum(0)
    inward = hops[0][:, None] >= hops[0]
    kinds = [(hops == hop) & side for hop in range(1, _HOPS + 1) for side in (inward, ~inward)]
    return torch.stack([hops == 0, *kinds]) * weights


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


class Encoded(NamedTuple):
    features: Tensor
    """[2, N, 22, C]"""
    gates: Tensor
    """[2, N, 22]"""
    graphs: Tensor
    """[2, B, 4, from, to]"""


class Attention(nn.Module):
    """Which joints matter in each frame, and which joints of a clip belong together."""

    def __init__(self, inputs: int) -> None:
        super().__init__()
        width, links = 4 * inputs, LEARNED_GRAPHS * JOINTS
        self.norm, self.widen = nn.BatchNorm1d(inputs), nn.Linear(inputs, width, bias=False)
        self.gate, self.gate_norm = nn.Linear(width, 1, bias=False), nn.BatchNorm1d(1)
        self.graph, self.graph_norm = nn.Linear(width, links, bias=False), nn.BatchNorm1d(links)

    def forward(self, local: Tensor, lengths: list[int]) -> tuple[Tensor, Tensor]:
        wide = self.widen(normalised(self.norm, local))
        gates = normalised(self.gate_norm, self.gate(wide)).sigmoid()
        means = torch.stack([clip.mean(1) for clip in wide.split(lengths, dim=1)], dim=1)
        links = normalised(self.graph_norm, self.graph(means)).tanh().relu()
        return gates, rearrange(links, "pair b w (k v) -> pair b k v w", v=JOINTS)


class GraphEncoder(nn.Module):
    def __init__(self, trunk: Sequence[int], branch: Sequence[int], dropout: float) -> None:
        super().__init__()
        self.width = 2 * branch[-1]
        self.input_norm = nn.BatchNorm1d(JOINTS * _CHANNELS)
        self.trunk = nn.ModuleList(
            GraphBlock(inputs, width, dropout, is_first=number == 0)
            for number, (inputs, width) in enumerate(pairwise([_CHANNELS, *trunk]))
        )
        widths = list(pairwise([trunk[-1], *branch]))
        self.local_branch = nn.ModuleList(GraphBlock(*pair, dropout) for pair in widths)
        self.attention = Attention(branch[-1])
        self.global_branch = nn.ModuleList(GraphBlock(*pair, dropout, is_global=True) for pair in widths)

    def forward(self, frames: Tensor, lengths: list[int]) -> Encoded:
        """Learners and experts, [2, N, 22, 3], pass together so that the same statistics normalise both."""
        timeline = Timeline(lengths, frames.device)
        trunk = normalised(self.input_norm, with_bones(frames).flatten(-2)).unflatten(-1, (JOINTS, -1))
        for block in self.trunk:
            trunk = block(trunk, timeline)
        local = trunk
        for block in self.local_branch:
            local = block(local, timeline)
        gates, graphs = self.attention(local, lengths)
        attended, graphs_by_frame = trunk * gates, graphs.index_select(1, timeline.clips)
        for block in self.global_branch:
            attended = block(attended, timeline, graphs_by_frame)
        return Encoded(torch.cat([attended, local], dim=-1), gates.squeeze(-1), graphs)
