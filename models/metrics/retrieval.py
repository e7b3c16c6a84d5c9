"""Ranks and recalls. A tie, or a score that is not a number, never counts in the model's favour."""

import math

import numpy as np
import torch
from torch import Tensor

from metaloom.engine.evaluation.evaluator import Scores
from metaloom.models.metrics.bootstrap import bootstrapped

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


METRICS = ["rsum", *RANK_METRICS]


def recall_scores(t2v: np.ndarray, owners: np.ndarray, v2t: np.ndarray, images: np.ndarray) -> Scores:
    """From the ranks of captions with their `owners`, and of `images`.

    An image is resampled together with its captions, so that rsum's interval covers both directions.
    """
    ranks = np.concatenate([t2v, v2t])

    def measure(rows: np.ndarray) -> dict[str, float]:
        figures: dict[str, float] = {}
        for direction, own in (("t2v", rows[rows < len(t2v)]), ("v2t", rows[rows >= len(t2v)])):
            figures |= {f"{direction}_{name}": value for name, value in rank_metrics(ranks[own]).items()}
            figures[f"{direction}_median_rank"] //= 1  # Rounded down, as this literature reports it.
        return {"rsum": sum(figures[name] for name in RECALLS), **figures}

    return bootstrapped(measure, np.concatenate([owners, images]).tolist())


def chance_rsum(captions: np.ndarray) -> float:
    """The expected rsum of random scores, from how many captions each image has."""
    total, recalls = int(captions.sum()), 0.0
    for k in RECALL_AT:
        drawn = min(k, total)
        misses = [math.comb(total - own, drawn) / math.comb(total, drawn) for own in captions.tolist() if own]
        recalls += min(k / len(captions), 1) + 1 - sum(misses) / len(misses)
    return 100 * recalls
