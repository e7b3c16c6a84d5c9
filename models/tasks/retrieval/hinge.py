"""The hinge loss that moves from all negatives to the hardest ones."""

import torch
from torch import Tensor

from metaloom.datasets.layout import Share


def hardness(beta: float, step: int) -> float:
    """The paper's k, for the update that follows `step` finished ones."""
    return 1 - beta ** (step + 1)


def hinge_sums(
    scores: Tensor, identity: Tensor, share: Share, pool: int, margin: float, k: float
) -> dict[str, Tensor]:
    """Sums over this rank's pairs, each of which is an anchor in both directions.

    `scores` [H, H] and `identity` [H, 2] cover all the slots held, with the true pairs on the diagonal.
    """
    own = slice(share.offset, share.offset + len(share.slots))
    pools = torch.arange(share.held.start, share.held.stop, device=scores.device) // pool
    is_negative = (pools[own, None] == pools) & (identity[own, None] != identity).all(-1)
    leads = torch.stack([scores[own], scores.T[own]]) - scores.diagonal()[own, None]
    costs = (margin + leads).relu() * is_negative
    return {
        "loss": (1 - k) * costs.sum() + k * costs.amax(-1).sum(),
        "accuracy": ((leads < 0) | ~is_negative).all(-1).sum() / 2,
        "k": scores.new_full((), k * len(share.slots)),
    }
