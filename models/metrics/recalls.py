"""Image-sentence retrieval's figures: recalls in both directions, their sum, and what guessing gets."""

import math

import numpy as np

from metaloom.engine.evaluation.evaluator import Scores
from metaloom.models.metrics.bootstrap import bootstrapped
from metaloom.models.metrics.retrieval import RANK_METRICS, RECALL_AT, RECALLS, rank_metrics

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
