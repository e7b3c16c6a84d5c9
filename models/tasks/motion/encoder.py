"""The graph encoder: a trunk, a local branch, the attention that it yields, and a global branch."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor, nn

from metaloom.datasets.motion.files import JOINTS
from metaloom.models.tasks.motion.blocks import LEARNED_GRAPHS, GraphBlock, Timeline, normalised
from metaloom.models.tasks.motion.skeleton import with_bones

_CHANNELS = 6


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
