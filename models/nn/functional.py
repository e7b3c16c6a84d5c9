"""Tensor functions that several models share."""

from collections.abc import Callable

import torch
from torch import Tensor


def full_precision(like: Tensor) -> torch.autocast:
    """A context that switches autocast off on the tensor's device."""
    return torch.autocast("cuda" if like.is_cuda else "cpu", enabled=False)


def without_padding(layer: Callable[[Tensor], Tensor], values: Tensor, mask: Tensor) -> Tensor:
    """Applies `layer` to the rows of [B, T, ...] where `mask` [B, T] holds. Padding comes out as zeros."""
    rows = layer(values[mask])
    return rows.new_zeros(*mask.shape, *rows.shape[1:]).index_put((mask,), rows)


def first_true(flags: Tensor, count: int) -> Tensor:
    """Along the last axis, the places of the true values, then others, up to `count`.

    Unlike `nonzero`, it need not wait for the device to learn the size of its result.
    """
    return (~flags).byte().argsort(stable=True)[..., :count]
