"""A block of CLIP's or SigLIP's towers: transformers' layers and names, with a forward pass of our own."""

from typing import Any

from torch import Tensor, nn

from metaloom.models.nn.cpu_bf16 import Activation, attention, linear, linears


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
