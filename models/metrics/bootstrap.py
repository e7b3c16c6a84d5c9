"""Confidence intervals by the percentile bootstrap."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from metaloom.datasets.sampling import keyed_rng
from metaloom.engine.evaluation.evaluator import Scores

RESAMPLES = 1000


def bootstrapped(measure: Callable[[np.ndarray], Mapping[str, float]], media: Sequence[int]) -> Scores:
    """Measures the examples, with a 95% interval for each figure.

    `measure` is given the numbers of the examples to use. Examples of one image or video are not
    independent, so they are resampled together, as `media` groups them.
    """
    values = dict(measure(np.arange(len(media))))
    kinds, groups = np.unique(np.asarray(media), return_inverse=True)
    rng, examples = keyed_rng("bootstrap"), np.arange(len(media))
    resampled = []
    for _ in range(RESAMPLES):
        times_drawn = np.bincount(rng.integers(len(kinds), size=len(kinds)), minlength=len(kinds))
        resampled.append(measure(np.repeat(examples, times_drawn[groups])))
    by_key = {key: np.array([figures.get(key, np.nan) for figures in resampled]) for key in values}
    intervals = {key: interval([each[key] for each in resampled if key in each]) for key in values}
    return Scores(values, intervals, resampled=by_key)


def interval(resampled: Sequence[float] | np.ndarray) -> tuple[float, float]:
    low, high = np.percentile(resampled, [2.5, 97.5])
    return float(low), float(high)
