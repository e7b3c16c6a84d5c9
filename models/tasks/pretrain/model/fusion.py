"""The encoder that sees [video tokens; text tokens], for several pairings of one batch at once."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from metaloom.models.nn.encoder import Encoder
from metaloom.models.text.bert import BertLayer
from metaloom.models.text.encoder import TextShape


@dataclass(frozen=True)
class Pairing:
    """P pairs of a video and a text, and what is wanted of them."""

    videos: Tensor | None = None
    """[P] rows of the videos; by default each in turn."""
    texts: Tensor | None = None
    read: Tensor | None = None
    """[P, Q] positions. The last layer computes only these; by default all."""
    causal: bool = False
    """Video sees only video, and text sees video and the text up to itself."""
    attention_maps: list[Tensor] | None = None
    """Gets each layer's attention [P, S, S]."""

    def join(self, video: Tensor, text: Tensor) -> Tensor:
        return torch.cat([_rows(video, self.videos), _rows(text, self.texts)], dim=1)


def summary_pairing(video: Tensor, videos: Tensor, texts: Tensor) -> Pairing:
    """Pairs of which only the text's [CLS] token, just behind the video [B, T, S, D], is read."""
    return Pairing(videos, texts, read=torch.full_like(videos, video.shape[1] * video.shape[2])[:, None])


class FusionInputs(NamedTuple):
    """Each pair is of the videos [B, V, D] and the texts [N, L, D]."""

    tokens: tuple[Tensor, Tensor]
    queries: tuple[Tensor, Tensor]
    keys_values: tuple[Tensor, Tensor]
    attention_mask: Tensor


class FusionEncoder(Encoder):
    def __init__(self, shape: TextShape | None, is_needed: bool) -> None:
        super().__init__()
        layers = (BertLayer(shape) for _ in range(shape.fusion_layers)) if shape else ()
        # Layers that are not kept still draw their weights, so that a seed gives the other parts the same.
        self.layers = nn.ModuleList(layer for layer in layers if is_needed)

    def blocks(self) -> list[nn.Module]:
        return list(self.layers)

    def stack(self) -> list[nn.Module]:
        return []  # It stands above both encoders, and keeps the whole rate.

    def inputs(self, video: Tensor, text: Tensor, attention_mask: Tensor) -> FusionInputs:
        """The first layer's projections do not depend on the partner, so all pairings share them."""
        first: Any = self.layers[0]
        video = video.flatten(1, 2)
        queries = first.query(video), first.query(text)
        keys_values = first.key_value(video), first.key_value(text)
        return FusionInputs((video, text), queries, keys_values, attention_mask)

    def forward(self, inputs: FusionInputs, pairing: Pairing) -> Tensor:
        """[P, Q, D]"""
        tokens, first, last = pairing.join(*inputs.tokens), self.layers[0], self.layers[-1]
        attention_mask = _rows(inputs.attention_mask, pairing.texts)
        visible = _visible(inputs.tokens[0].shape[1], attention_mask, pairing.causal)
        projected = pairing.join(*inputs.queries), pairing.join(*inputs.keys_values)
        for layer in self.layers:
            tokens = layer(
                tokens,
                visible,
                projected=projected if layer is first else None,
                read=pairing.read if layer is last else None,
                attention_maps=pairing.attention_maps,
            )
        return tokens


def _rows(values: Tensor, rows: Tensor | None) -> Tensor:
    return values if rows is None else values.index_select(0, rows)


def _visible(video_length: int, attention_mask: Tensor, causal: bool) -> Tensor:
    visible = nn.functional.pad(attention_mask, (video_length, 0), value=True)[:, None, None]
    if not causal:
        return visible
    places = torch.arange(visible.shape[-1], device=attention_mask.device)
    return visible & ((places < video_length) | (places <= places[:, None]))
