from itertools import permutations

import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

from metaloom.models.metrics.segments import boundary_scores, changes, frame_scores


def test_frame_scores_worked_by_hand():
    classes = np.array([7, 7, 7, 7, 2, 2, 2, 2, 2, 2])
    clusters = np.array([0, 0, 0, 1, 1, 1, 1, 1, 2, 2])
    expected = {"mof": 70, "iou": 100 * (3 / 4 + 4 / 7) / 4, "f1": 100 * (6 / 7 + 8 / 11) / 3}
    assert frame_scores(clusters, classes, wanted=4) == pytest.approx(expected)
    assert changes(clusters).tolist() == [3, 8]


@pytest.mark.parametrize(("own", "true"), [(4, 4), (2, 5), (5, 3), (1, 1)])
def test_mof_is_the_best_of_all_one_to_one_matchings(own, true):
    rng = np.random.default_rng(0)
    clusters, classes = rng.integers(own, size=60), rng.integers(true, size=60)
    best = max(np.mean(np.array(order)[clusters] == classes) for order in permutations(range(5)))
    assert frame_scores(clusters, classes, own)["mof"] == pytest.approx(100 * best)


def test_boundaries_are_paired_one_to_one_and_as_often_as_can_be():
    rng = np.random.default_rng(0)
    for _ in range(100):
        found, true = (np.sort(rng.choice(40, size, replace=False)) for size in (8, 5))
        near = abs(found[:, None] - true) <= 2
        hits = near[linear_sum_assignment(near, maximize=True)].sum()
        expected = [100 * hits / 8, 100 * hits / 5, 200 * hits / 13]
        assert list(boundary_scores(found, true, 2).values()) == pytest.approx(expected)


def test_no_boundaries_are_right_only_where_there_are_none():
    none, one = np.array([]), np.array([3])
    scores = [set(boundary_scores(*pair, 2).values()) for pair in ((none, none), (none, one), (one, none))]
    assert scores == [{100}, {0}, {0}]
