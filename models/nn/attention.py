"""Attention over padded sequences, by the kernel that suits the device."""

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend

from metaloom.models.nn.blocks import keeping_only_inputs
from metaloom.torch_internals import attention_kernel, constant_when_compiled, flash_attention

_LEVELS = 2**16
_MOST_FLASH_ROWS = 2**15 - 1
"""Each is two sequences, and CUDA's grid has room for 65,535."""


def attend(query: Tensor, key: Tensor, value: Tensor, visible: Tensor, dropout: float) -> Tensor:
    """[N, heads, Q or S, d] each. `visible` [N, 1, 1 or Q, S] has a true value in every row.

    Where all queries share one row, its false values are padding, and come last.
    """
    count, _, _, width = query.shape
    fits_flash = visible.shape[2] == 1 and 0 < count <= _MOST_FLASH_ROWS
    if fits_flash and _prefers_flash(query.device, query.dtype, width, dropout):
        return _by_lengths(query, key, value, visible.sum((1, 2, 3)), dropout)
    if not dropout or not query.is_cpu or torch.compiler.is_compiling():
        return F.scaled_dot_product_attention(query, key, value, visible, dropout)
    # SDPA would keep three float maps for the backward pass. This keeps one, and a byte for each weight.
    scores = (query * query.shape[-1] ** -0.5) @ key.mT
    weights = scores.add_(torch.where(visible, 0.0, -torch.inf)).softmax(-1)
    dropped = min(round(dropout * _LEVELS), _LEVELS - 1)
    mixed = keeping_only_inputs(_mix, weights, _random_levels(weights.shape) >= dropped - _LEVELS // 2, value)
    return mixed * (_LEVELS / (_LEVELS - dropped))


@constant_when_compiled
def _prefers_flash(device: torch.device, dtype: torch.dtype, width: int, dropout: float) -> bool:
    """Whether only the mask would keep SDPA off the flash kernel. cuDNN's, where preferred, takes masks."""
    if device.type != "cuda" or torch.version.hip or width % 8:
        return False
    example = torch.empty(1, 1, 128, width, device=device, dtype=dtype, requires_grad=True)
    return attention_kernel(example, dropout) == SDPBackend.FLASH_ATTENTION


def _by_lengths(query: Tensor, key: Tensor, value: Tensor, lengths: Tensor, dropout: float) -> Tensor:
    """The flash kernel takes no mask, but sequences of any lengths, end to end.

    Each row's padding is given as one more sequence, which has no queries and gets a gradient of zero. So
    nothing is moved, and no shape depends on the lengths.
    """
    count, queries, keys = len(query), query.shape[2], key.shape[2]
    bounds = torch.arange(2 * count + 1, device=query.device)
    query_starts = (bounds + 1) // 2 * queries
    key_starts = bounds // 2 * keys + F.pad(F.pad(lengths[:, None], (1, 0)).flatten(), (0, 1))
    query, key, value = (each.transpose(1, 2).flatten(0, 1) for each in (query, key, value))
    starts = query_starts.int(), key_starts.int()
    mixed = flash_attention(query, key, value, starts, (queries, keys), dropout)
    return torch.unflatten(mixed, 0, (count, queries)).transpose(1, 2)


def _mix(weights: Tensor, kept: Tensor, value: Tensor) -> Tensor:
    return (weights * kept.view(torch.uint8)) @ value


def _random_levels(shape: torch.Size) -> Tensor:
    """Uniform int16 values, four from each draw of the generator."""
    words = torch.empty(-(-shape.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
    return words.view(torch.int16)[: shape.numel()].view(shape)
