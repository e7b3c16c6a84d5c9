"""The encoder that sees [video tokens; text tokens], for several pairings of one batch at once."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from metaloom.models.text.bert import BertLayer, TextShape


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


class FusionEncoder(nn.Module):
    def __init__(self, shape: TextShape) -> None:
        super().__init__()
        self.layers = nn.ModuleList(BertLayer(shape) for _ in range(shape.fusion_layers))

    def forward(
        self, video: Tensor, text: Tensor, attention_mask: Tensor, pairings: Mapping[str, Pairing]
    ) -> dict[str, Tensor]:
        """video [B, V, D], text [N, L, D] and present [N, L] -> [P, Q, D] for each pairing."""
        if not pairings:
            return {}
        # The first layer's projections do not depend on the partner, so all pairs share them.
        first: Any = self.layers[0]
        queries = first.query(video), first.query(text)
        keys_values = first.key_value(video), first.key_value(text)
        fused = {}
        for name, pairing in pairings.items():
            tokens = pairing.join(video, text)
            visible = _visible(video.shape[1], _rows(attention_mask, pairing.texts), pairing.causal)
            for layer in self.layers:
                tokens = layer(
                    tokens,
                    visible,
                    projected=(pairing.join(*queries), pairing.join(*keys_values))
                    if layer is first
                    else None,
                    read=pairing.read if layer is self.layers[-1] else None,
                    attention_maps=pairing.attention_maps,
                )
            fused[name] = tokens
        return fused


def _rows(values: Tensor, rows: Tensor | None) -> Tensor:
    return values if rows is None else values.index_select(0, rows)


def _visible(video_length: int, attention_mask: Tensor, causal: bool) -> Tensor:
    visible = nn.functional.pad(attention_mask, (video_length, 0), value=True)[:, None, None]
    if not causal:
        return visible
    places = torch.arange(visible.shape[-1], device=attention_mask.device)
    return visible & ((places < video_length) | (places <= places[:, None]))
