"""Weights cast to bf16 once for all the micro-batches of a step. Autocast casts them anew in each pass."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

_kept: list[dict[tuple[Tensor, ...], Tensor]] = []


@contextlib.contextmanager
def keeping_casts() -> Iterator[None]:
    """No weight may change inside."""
    _kept.append(_kept[-1] if _kept else {})
    try:
        yield
    finally:
        _kept.pop()


def joined_in_bf16(weights: Sequence[Tensor]) -> Tensor:
    """End to end along the first axis, with no gradient."""
    kept, key = _kept[-1] if _kept else {}, tuple(weights)
    if key not in kept:
        kept[key] = torch.empty(len(key) * len(key[0]), *key[0].shape[1:], dtype=torch.bfloat16)
        for part, weight in zip(kept[key].chunk(len(key)), key, strict=True):
            part.copy_(weight.detach())
    return kept[key]
