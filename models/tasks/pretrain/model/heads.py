"""The heads: those for words, matches and embeddings, which objectives share, and objectives' own."""

import math
from collections import OrderedDict
from typing import Literal

import torch
from einops.layers.torch import Rearrange
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from metaloom.engine.config.settings import Settings
from metaloom.models.nn.functional import full_precision
from metaloom.models.text.encoder import TextShape

_FIRST_TEMPERATURE, _LOWEST_TEMPERATURE = 0.07, 0.01


class WordHead(nn.Sequential):
    """BERT's prediction head, with a decoder that is not tied to the embeddings."""

    def __init__(self, shape: TextShape) -> None:
        super().__init__()
        self.transform = nn.Linear(shape.width, shape.width)
        self.activation = shape.build_activation()
        self.norm = nn.LayerNorm(shape.width, shape.eps)
        self.decoder = nn.Linear(shape.width, shape.vocabulary)


class MatchHead(nn.Module):
    def __init__(self, shape: TextShape) -> None:
        super().__init__()
        self.dropout = nn.Dropout(shape.dropout)
        self.widen = nn.Linear(shape.width, 2 * shape.width)
        self.score = nn.Linear(2 * shape.width, 1)

    def forward(self, summary: Tensor) -> Tensor:
        """The text's fused [CLS] token [P, D] -> [P]."""
        hidden = F.relu(self.widen(self.dropout(summary)))
        # Scores are divided by a small temperature and ranked, which half precision would turn into ties.
        with full_precision(summary):
            return self.score(hidden.float())[:, 0]  # type: ignore[no-any-return]


class ContrastHead(nn.Module):
    """Unit-length embeddings of videos and texts, from their tokens before fusion."""

    def __init__(self, shape: TextShape, embedding_width: int) -> None:
        super().__init__()
        self.dropout = nn.Dropout(shape.dropout)
        self.video = nn.Linear(2 * shape.width, embedding_width)
        self.text = nn.Linear(shape.width, embedding_width)
        self.log_scale = nn.Parameter(torch.tensor([-math.log(_FIRST_TEMPERATURE)]))

    def embed_video(self, tokens: Tensor) -> Tensor:
        """[B, T, 1 + h*w, D] -> [B, E], from the mean summary token and the mean patch."""
        pooled = torch.cat([tokens[:, :, 0].mean(1), tokens[:, :, 1:].mean((1, 2))], dim=1)
        return F.normalize(self.video(self.dropout(pooled)).float())

    def embed_text(self, tokens: Tensor, attention_mask: Tensor) -> Tensor:
        """[N, L, D] with zeros as padding -> [N, E], from the mean token."""
        pooled = tokens.sum(1) / attention_mask.sum(1, keepdim=True)
        return F.normalize(self.text(self.dropout(pooled)).float())

    def logits(self, queries: Tensor, candidates: Tensor) -> Tensor:
        # Past the limit it is mirrored back. Clamped, it would get no gradient and stay there for ever.
        mirrored = -2 * math.log(_LOWEST_TEMPERATURE) - self.log_scale
        with full_precision(queries):
            return (
                queries
                @ candidates.T
                * torch.where(mirrored < self.log_scale, mirrored, self.log_scale).exp()
            )


HeadKind = Literal["linear", "mlp", "codes"]


class HeadShape(Settings):
    """All that is needed to rebuild an objective's own head without its teacher."""

    kind: HeadKind
    """`linear` and `mlp` predict [N, outputs]; `codes` predicts logits [N, cells, outputs]."""
    outputs: PositiveInt
    span: PositiveInt = 1
    """How many adjacent frames' tokens are concatenated as the input."""
    cells: PositiveInt = 16


def build_head(shape: HeadShape, width: int) -> nn.Module:
    """A head that takes tokens [N, span*width]."""
    inputs = shape.span * width
    if shape.kind == "linear":
        return nn.Linear(inputs, shape.outputs)
    if shape.kind == "mlp":
        return _mlp(inputs, 2 * width, shape.outputs)
    cell_width = -(-2 * width // shape.cells)
    return nn.Sequential(
        OrderedDict(
            widen=nn.Linear(inputs, cell_width * shape.cells),
            shuffle=Rearrange("n (c cell) -> n cell c", c=cell_width, cell=shape.cells),
            # A narrow model's cells have only a few channels, too few to tell hundreds of codes apart.
            classify=_mlp(cell_width, max(2 * cell_width, 64), shape.outputs),
        )
    )


def _mlp(inputs: int, hidden: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, outputs))
