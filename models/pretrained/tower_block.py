"""A block of CLIP's or SigLIP's towers: transformers' layers and names, with a forward pass of our own."""

from typing import Any

import torch
from torch import Tensor, nn

from metaloom.engine.optim.casts import keeping_casts
from metaloom.engine.optim.freezing import is_frozen
from metaloom.models.nn.cpu_bf16 import Activation, applies, attention, linear, linears

_TOKENS_AT_ONCE = 1024
"""For each thread. What a block makes of so many stays in the processor's caches."""


class TowerBlock(nn.Module):
    self_attn: Any
    mlp: Any
    layer_norm1: nn.LayerNorm
    layer_norm2: nn.LayerNorm

    def __init__(self, theirs: nn.Module, activation: Activation) -> None:
        super().__init__()
        for name, part in theirs.named_children():
            self.add_module(name, part)
        self.activation = activation

    def forward(self, tokens: Tensor, causal: bool = False, only: Tensor | None = None) -> Tensor:
        """[N, S, C]. With `only` [N], just that place of each sequence, as [N, C]."""
        if not applies(tokens) or self._must_be_whole(tokens):
            return self._whole(tokens, causal, only)
        count = max(1, _TOKENS_AT_ONCE * torch.get_num_threads() // tokens.shape[1])
        pieces = tokens.split(count)
        places = [None] * len(pieces) if only is None else only.split(count)
        with keeping_casts():
            return torch.cat(
                [self._whole(piece, causal, at) for piece, at in zip(pieces, places, strict=True)]
            )

    def _must_be_whole(self, tokens: Tensor) -> bool:
        """Dropout counts too, since the two passes of gradient caching must draw it alike."""
        learns = torch.is_grad_enabled() and (tokens.requires_grad or not is_frozen(self))
        return learns or (self.training and self.self_attn.dropout > 0)

    def _whole(self, tokens: Tensor, causal: bool, only: Tensor | None) -> Tensor:
        layers = self.self_attn
        projected = linears(self.layer_norm1(tokens), layers.q_proj, layers.k_proj, layers.v_proj)
        query, key, value = (each.unflatten(-1, (layers.num_heads, -1)).transpose(1, 2) for each in projected)
        mixed = attention(query, key, value, dropout=layers.dropout if self.training else 0, causal=causal)
        mixed = mixed.transpose(1, 2).flatten(2)
        if only is not None:
            places = only[:, None, None].expand(-1, 1, tokens.shape[2])
            tokens, mixed = tokens.gather(1, places)[:, 0], mixed.gather(1, places)[:, 0]
        tokens = tokens + linear(mixed, layers.out_proj)
        hidden = linear(self.layer_norm2(tokens), self.mlp.fc1)
        return tokens + linear(self.activation(hidden), self.mlp.fc2)
