"""BERT's embeddings and layers, written so that a caller can leave out work that nothing reads."""

from typing import Any, Literal, Self

import torch
from einops import rearrange
from pydantic import NonNegativeInt, PositiveInt, model_validator
from torch import Tensor, nn

from metaloom.datasets.video_text.batch import Texts
from metaloom.engine.config.settings import Settings
from metaloom.errors import InputError
from metaloom.models.nn.blocks import Block, keeping_only_inputs
from metaloom.models.nn.functional import attend


class TextShape(Settings):
    vocabulary: PositiveInt
    width: PositiveInt
    heads: PositiveInt
    mlp_width: PositiveInt
    encoder_layers: NonNegativeInt
    fusion_layers: PositiveInt
    positions: PositiveInt = 512
    first_position: NonNegativeInt = 0
    """RoBERTa counts from just past its padding id."""
    token_types: PositiveInt = 2
    activation: Literal["gelu", "gelu_new", "relu"] = "gelu"
    eps: float = 1e-12
    dropout: float = 0.1
    attention_dropout: float = 0.1

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.width % self.heads:
            raise ValueError("the heads must divide the width")
        return self

    def check_length(self, max_tokens: int) -> None:
        if max_tokens > (room := self.positions - self.first_position):
            raise InputError(f"the text model has {room} positions. Lower `max_tokens` to that.")

    def build_activation(self) -> nn.Module:
        if self.activation == "relu":
            return nn.ReLU()
        return nn.GELU("tanh" if self.activation == "gelu_new" else "none")


def take(sequences: Tensor, positions: Tensor) -> Tensor:
    """[N, S, D] and [N, Q] -> [N, Q, D]."""
    return sequences.gather(1, positions[..., None].expand(-1, -1, sequences.shape[-1]))


class BertLayer(Block):
    def __init__(self, shape: TextShape) -> None:
        super().__init__()
        self._heads, self._attention_dropout = shape.heads, shape.attention_dropout
        self.query = nn.Linear(shape.width, shape.width)
        self.key_value = nn.Linear(shape.width, 2 * shape.width)
        self.attention_output = nn.Linear(shape.width, shape.width)
        self.attention_norm = nn.LayerNorm(shape.width, shape.eps)
        self.widen = nn.Linear(shape.width, shape.mlp_width)
        self.activation = shape.build_activation()
        self.narrow = nn.Linear(shape.mlp_width, shape.width)
        self.output_norm = nn.LayerNorm(shape.width, shape.eps)
        self.dropout = nn.Dropout(shape.dropout)

    def forward(self, tokens: Tensor, visible: Tensor, **options: Any) -> Tensor:
        return self.run(BertLayer._transform, tokens, visible, **options)

    def _transform(
        self,
        tokens: Tensor,
        visible: Tensor,
        *,
        read: Tensor | None = None,
        projected: tuple[Tensor, Tensor] | None = None,
        slots: Tensor | None = None,
        attention_maps: list[Tensor] | None = None,
    ) -> Tensor:
        """[N, S, D] -> [N, S, D]. `visible` [N, 1, 1 or S, S] says which keys each query may see.

        read: [N, Q] positions. Only these are computed, and the result is [N, Q, D].
        projected: `query(tokens)` and `key_value(tokens)`, where the caller has them already.
        slots: `tokens` and the result are [len(slots), D], the places of the flattened [N, S] in use.
        attention_maps: gets the attention [N, S, S], averaged over heads.
        """
        key_value = projected[1] if projected else self.key_value(tokens)
        query = projected[0] if projected else None
        if read is not None:
            tokens, query = take(tokens, read), None if query is None else take(query, read)
            if visible.shape[2] > 1:
                visible = take(visible[:, 0], read)[:, None]
        query = self.query(tokens) if query is None else query
        if slots is not None:
            query, key_value = (unpack(x, slots, len(visible), visible.shape[-1]) for x in (query, key_value))

        query = rearrange(query, "n q (head d) -> n head q d", head=self._heads)
        key, value = rearrange(
            key_value, "n s (two head d) -> two n head s d", two=2, head=self._heads
        ).unbind()
        dropout = self._attention_dropout if self.training else 0.0
        mixed = attend(query, key, value, visible, dropout)
        mixed = rearrange(mixed, "n head q d -> n q (head d)")
        if attention_maps is not None:
            scores = (query @ key.mT * query.shape[-1] ** -0.5).masked_fill(~visible, -torch.inf)
            attention_maps.append(scores.float().softmax(-1).mean(1))
        if slots is not None:
            mixed = mixed.flatten(0, 1).index_select(0, slots)

        tokens = self.attention_norm(tokens + self.dropout(self.attention_output(mixed)))
        change = keeping_only_inputs(lambda wide: self.narrow(self.activation(wide)), self.widen(tokens))
        return self.output_norm(tokens + self.dropout(change))  # type: ignore[no-any-return]


def unpack(tokens: Tensor, slots: Tensor, count: int, length: int) -> Tensor:
    """[len(slots), D] -> [count, length, D], with zeros as padding."""
    return (
        tokens.new_zeros(count * length, tokens.shape[1]).index_copy(0, slots, tokens).view(count, length, -1)
    )


class TextEncoder(nn.Module):
    """The embedding layer, then any layers that see the text alone. Padding is never computed."""

    def __init__(self, shape: TextShape) -> None:
        super().__init__()
        self._first_position = shape.first_position
        self.words = nn.Embedding(shape.vocabulary, shape.width)
        self.positions = nn.Embedding(shape.positions, shape.width)
        self.token_types = nn.Embedding(shape.token_types, shape.width)
        self.norm = nn.LayerNorm(shape.width, shape.eps)
        self.dropout = nn.Dropout(shape.dropout)
        self.layers = nn.ModuleList(BertLayer(shape) for _ in range(shape.encoder_layers))

    def forward(self, texts: Texts) -> Tensor:
        """-> [N, L, D]"""
        count, length = texts.ids.shape
        tokens = self.words(texts.ids.flatten()[texts.slots]) + self.token_types.weight[0]
        tokens = self.dropout(self.norm(tokens + self.positions(texts.slots % length + self._first_position)))
        for layer in self.layers:
            tokens = layer(tokens, texts.present[:, None, None], slots=texts.slots)
        return unpack(tokens, texts.slots, count, length) * texts.present[..., None]
