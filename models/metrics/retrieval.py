"""Ranks and recalls. A tie, or a score that is not a number, never counts in the model's favour."""

import numpy as np
import torch
from torch import Tensor

RECALL_AT = (1, 5, 10)
RECALLS = [f"{direction}_r{k}" for direction in ("t2v", "v2t") for k in RECALL_AT]
RANK_METRICS = [*RECALLS, "t2v_median_rank", "t2v_mean_rank", "v2t_median_rank", "v2t_mean_rank"]


def shortlisted(scores: Tensor, matches: Tensor, size: int) -> Tensor:
    """[Q, G] -> [Q, G], true for each query's best `size`. A match loses a tie for the last place."""
    handicapped = torch.where(matches, scores.nextafter(scores.new_tensor(-torch.inf)), scores)
    best = handicapped.nan_to_num(-torch.inf).topk(min(size, scores.shape[1])).indices
    return torch.zeros_like(matches).scatter_(1, best, True)


def match_ranks(scores: Tensor, matches: Tensor) -> Tensor:
    """[Q, G] -> [Q]: the place, from 1, of each query's best match."""
    best = scores.nan_to_num(-torch.inf).masked_fill(~matches, -torch.inf).amax(1, keepdim=True)
    return 1 + (~matches & ~(scores < best)).sum(1)


def reranked_match_ranks(first: Tensor, second: Tensor, shortlist: Tensor, matches: Tensor) -> Tensor:
    """The shortlist comes first, in the order of `second`; the rest follow in the order of `first`."""
    inside = match_ranks(second.masked_fill(~shortlist, -torch.inf), matches & shortlist)
    outside = match_ranks(first.masked_fill(shortlist, torch.inf), matches)
    return torch.where((matches & shortlist).any(1), inside, outside)


def rank_metrics(ranks: np.ndarray) -> dict[str, float]:
    recalls = {f"r{k}": 100 * float((ranks <= k).mean()) for k in RECALL_AT}
    return recalls | {"median_rank": float(np.median(ranks)), "mean_rank": float(ranks.mean())}


def leaders(first: Tensor, second: Tensor, shortlist: Tensor, count: int) -> list[list[int]]:
    """Each query's first `count` candidates after re-ranking."""
    inside = second.masked_fill(~shortlist, -torch.inf).topk(min(count, int(shortlist[0].sum())))
    rest = min(count, first.shape[1]) - inside.indices.shape[1]
    outside = first.masked_fill(shortlist, -torch.inf).topk(rest)
    return torch.cat([inside.indices, outside.indices], dim=1).tolist()
