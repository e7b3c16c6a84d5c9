"""Keeps padding out of layers that would otherwise see it, such as BatchNorm."""

from collections.abc import Callable

from torch import Tensor


def on_present(layer: Callable[[Tensor], Tensor], values: Tensor, present: Tensor) -> Tensor:
    """Applies `layer` to the rows of [B, T, ...] where `present` [B, T] holds. Padding comes out as zeros."""
    rows = layer(values[present])
    return rows.new_zeros(*present.shape, *rows.shape[1:]).index_put((present,), rows)
