"""For the sums that a reduced precision would spoil."""

import torch
from torch import Tensor


def full_precision(like: Tensor) -> torch.autocast:
    """A context that switches autocast off on the tensor's device."""
    return torch.autocast("cuda" if like.is_cuda else "cpu", enabled=False)
