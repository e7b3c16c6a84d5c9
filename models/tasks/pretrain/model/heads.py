"""The heads: those for words, matches and embeddings, which objectives share, and objectives' own."""

import math
from collections import OrderedDict
from typing import Any, Literal, cast

import torch
from einops.layers.torch import Rearrange
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from metaloom.errors import InputError
from metaloom.models.encoders.base import TextEncoderConfig
from metaloom.models.encoders.bert import initialise
from metaloom.models.nn.functional import full_precision
from metaloom.models.parts import Part

MATCH_HEADS = frozenset({"match", "late_match", "prompts"})
"""Those that score a pair from its tokens. The first two add their scores, and replace the last."""

_FIRST_TEMPERATURE = 0.07


class WordHeadConfig(Part):
    kind: str = "words"

    def build(self, model: Any) -> nn.Module:
        return WordHead(model.architecture.text).apply(initialise)


class WordHead(nn.Sequential):
    """BERT's prediction head, with a decoder that is not tied to the embeddings."""

    def __init__(self, text: TextEncoderConfig) -> None:
        super().__init__()
        self.transform = nn.Linear(text.width, text.width)
        self.activation = text.build_activation()
        self.norm = nn.LayerNorm(text.width, text.eps)
        self.decoder = nn.Linear(text.width, text.vocabulary)


class MatchHeadConfig(Part):
    kind: str = "match"

    def build(self, model: Any) -> nn.Module:
        return MatchHead(model.architecture.text).apply(initialise)


class MatchHead(nn.Module):
    def __init__(self, text: TextEncoderConfig) -> None:
        super().__init__()
        self.dropout = nn.Dropout(text.dropout)
        self.widen = nn.Linear(text.width, 2 * text.width)
        self.score = nn.Linear(2 * text.width, 1)

    def forward(self, token: Tensor) -> Tensor:
        """The text's fused [CLS] token [P, D] -> [P]."""
        hidden = F.relu(self.widen(self.dropout(token)))
        # Scores are divided by a small temperature and ranked, which half precision would turn into ties.
        with full_precision(token):
            return self.score(hidden.float())[:, 0]  # type: ignore[no-any-return]


class LateMatchHeadConfig(Part):
    kind: str = "late_match"
    width: PositiveInt
    """At which it compares tokens."""

    def build(self, model: Any) -> nn.Module:
        return LateMatchHead(model.text.width, self.width)


class LateMatchHead(nn.Module):
    """Late interaction, as in ColBERT and FILIP: each word looks for its most similar video token."""

    def __init__(self, width: int, embedding_width: int) -> None:
        super().__init__()
        # A frozen vision encoder cannot adapt its tokens to words, so that side has a hidden layer.
        self.video = nn.Sequential(
            nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, embedding_width)
        )
        self.text = nn.Linear(width, embedding_width)

    def forward(
        self, video: Tensor, text: Tensor, present: Tensor, video_rows: Tensor, text_rows: Tensor
    ) -> Tensor:
        """The mean of those cosines [P], for pairs of rows of `video` [B, T, S, D] and `text` [N, L, D]."""
        video = F.normalize(self.video(video.flatten(1, 2)), dim=-1).index_select(0, video_rows)
        text = F.normalize(self.text(text), dim=-1).index_select(0, text_rows)
        best, present = (text @ video.mT).max(-1).values.float(), present.index_select(0, text_rows)
        return (best * present).sum(1) / present.sum(1)


class ContrastHeadConfig(Part):
    kind: str = "contrast"
    width: PositiveInt
    """Of its embeddings."""
    has_bias: bool = False
    """The sigmoid loss's."""
    projects: bool | Literal["text"] = True
    """False for towers that end in their projections, and `text` if only the vision tower does."""
    text_norm: PositiveFloat | None = None
    """The epsilon of a LayerNorm in front of a text tower's projection."""
    lowest_temperature: PositiveFloat = 0.01

    @property
    def optional(self) -> list[str]:
        return ["bias"] * self.has_bias

    def build(self, model: Any) -> nn.Module:
        if not model.architecture.is_dual_encoder:
            layers = (nn.Linear(times * model.text.width, self.width) for times in (2, 1))
            return ContrastHead(self, *layers, dropout=model.architecture.text.dropout).apply(initialise)
        video = self._projection(model.vision.width, self.projects is True)
        text = self._projection(model.text_tower.width, bool(self.projects))
        if self.text_norm:
            norm = nn.LayerNorm(model.text_tower.width, self.text_norm)
            text = nn.Sequential(OrderedDict(layer_norm=norm, proj=text))
        return ContrastHead(self, video, text, dropout=0)

    def _projection(self, width: int, is_wanted: bool) -> nn.Module:
        return nn.Linear(width, self.width, bias=False) if is_wanted else nn.Identity()

    def joined_with(self, stored: Part, is_resumed: bool) -> Part:
        has_bias = self.has_bias or cast(ContrastHeadConfig, stored).has_bias
        return stored.model_copy(update={"width": self.width, "has_bias": has_bias})


class ContrastHead(nn.Module):
    """Unit-length embeddings of videos and texts, from their pooled vectors."""

    def __init__(
        self, config: ContrastHeadConfig, video: nn.Module, text: nn.Module, *, dropout: float
    ) -> None:
        super().__init__()
        has_bias, self._lowest_temperature = config.has_bias, config.lowest_temperature
        self.dropout, self.video, self.text = nn.Dropout(dropout), video, text
        # Where CLIP and SigLIP start.
        self.log_scale = nn.Parameter(
            torch.tensor([math.log(10) if has_bias else -math.log(_FIRST_TEMPERATURE)])
        )
        self.bias = nn.Parameter(torch.tensor([-10.0])) if has_bias else None

    def embed_video(self, pooled: Tensor) -> Tensor:
        return F.normalize(self.video(self.dropout(pooled)).float(), dim=-1)

    def embed_text(self, pooled: Tensor) -> Tensor:
        return F.normalize(self.text(self.dropout(pooled)).float())

    def logits(self, queries: Tensor, candidates: Tensor) -> Tensor:
        with full_precision(queries):
            logits = queries @ candidates.T * self.scale()
        return logits if self.bias is None else logits + self.bias

    def scale(self) -> Tensor:
        if self.bias is not None:  # The sigmoid loss has no limit on it.
            return self.log_scale.exp()
        # Past the limit it is mirrored back. Clamped, it would get no gradient and stay there for ever.
        mirrored = -2 * math.log(self._lowest_temperature) - self.log_scale
        return torch.where(mirrored < self.log_scale, mirrored, self.log_scale).exp()


HeadForm = Literal["linear", "mlp", "codes", "layers"]


class HeadConfig(Part):
    """An objective's own head. It is rebuilt without the objective, and without its teacher."""

    kind: str = "head"
    reads: str
    """The part whose tokens it takes, such as `vision` or `fusion`."""
    outputs: PositiveInt | None = None
    """By default that part's width."""
    form: HeadForm = "linear"
    """It predicts [N, outputs]; but `codes` logits [N, cells, outputs], and `layers` [N, span, outputs]."""
    span: PositiveInt = 1
    """How many adjacent frames' tokens are concatenated as the input; or how many layers there are."""
    cells: PositiveInt = 16
    starts_at_zero: bool = False

    def build(self, model: Any) -> nn.Module:
        """It takes tokens [N, span*width], or for layers [N, span, width]."""
        head = self._layers(model.get_submodule(self.reads).width)
        *_, output = head.modules()
        for parameter in output.parameters() if self.starts_at_zero else ():
            nn.init.zeros_(parameter)
        return head

    def joined_with(self, stored: Part, is_resumed: bool) -> Part:
        for key in ("kind", "reads", "form", "span", "cells", "outputs") if is_resumed else ():
            if (was := getattr(stored, key)) != getattr(self, key):
                raise InputError(
                    f"its `{key}` is {was} in the run's checkpoint, and now {getattr(self, key)}. "
                    "Undo the change, or set another `output` to start a new run."
                )
        return self

    def _layers(self, width: int) -> nn.Module:
        inputs, outputs = self.span * width, self.outputs or width
        if self.form == "layers":
            return _PerLayer(nn.Linear(width, outputs) for _ in range(self.span))
        if self.form == "linear":
            return nn.Linear(inputs, outputs)
        if self.form == "mlp":
            return _mlp(inputs, 2 * width, outputs)
        cell_width = -(-2 * width // self.cells)
        return nn.Sequential(
            OrderedDict(
                widen=nn.Linear(inputs, cell_width * self.cells),
                shuffle=Rearrange("n (c cell) -> n cell c", c=cell_width, cell=self.cells),
                # A narrow model's cells have only a few channels, too few to tell hundreds of codes apart.
                classify=_mlp(cell_width, max(2 * cell_width, 64), outputs),
            )
        )


class _PerLayer(nn.ModuleList):
    def forward(self, tokens: Tensor) -> Tensor:
        layers = F.layer_norm(tokens, tokens.shape[-1:]).unbind(1)
        return torch.stack([linear(layer) for linear, layer in zip(self, layers, strict=True)], dim=1)


def _mlp(inputs: int, hidden: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, outputs))
