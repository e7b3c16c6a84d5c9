"""Tensor functions that several models share."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from metaloom.models.nn.blocks import keeping_only_inputs


def full_precision(like: Tensor) -> torch.autocast:
    """A context that switches autocast off on the tensor's device."""
    return torch.autocast("cuda" if like.is_cuda else "cpu", enabled=False)


def without_padding(layer: Callable[[Tensor], Tensor], values: Tensor, mask: Tensor) -> Tensor:
    """Applies `layer` to the rows of [B, T, ...] where `mask` [B, T] holds. Padding comes out as zeros."""
    rows = layer(values[mask])
    return rows.new_zeros(*mask.shape, *rows.shape[1:]).index_put((mask,), rows)


_LEVELS = 2**16


def attend(query: Tensor, key: Tensor, value: Tensor, visible: Tensor, dropout: float) -> Tensor:
    """[N, heads, Q or S, d] each. `visible` [N, 1, 1 or Q, S] has a true value in every row."""
    if not dropout or not query.is_cpu or torch.compiler.is_compiling():
        return F.scaled_dot_product_attention(query, key, value, visible, dropout)
    # SDPA would keep three float maps for the backward pass. This keeps one, and a byte for each weight.
    scores = (query * query.shape[-1] ** -0.5) @ key.mT
    weights = scores.add_(torch.where(visible, 0.0, -torch.inf)).softmax(-1)
    dropped = min(round(dropout * _LEVELS), _LEVELS - 1)
    mixed = keeping_only_inputs(_mix, weights, _random_levels(weights.shape) >= dropped - _LEVELS // 2, value)
    return mixed * (_LEVELS / (_LEVELS - dropped))


def _mix(weights: Tensor, kept: Tensor, value: Tensor) -> Tensor:
    return (weights * kept.view(torch.uint8)) @ value


def _random_levels(shape: torch.Size) -> Tensor:
    """Uniform int16 values, four from each draw of the generator."""
    words = torch.empty(-(-shape.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
    return words.view(torch.int16)[: shape.numel()].view(shape)


def first_true(flags: Tensor, count: int) -> Tensor:
    """Along the last axis, the places of the true values, then others, up to `count`.

    Unlike `nonzero`, it need not wait for the device to learn the size of its result.
    """
    return (~flags).byte().argsort(stable=True)[..., :count]
