import numpy as np
import pytest
import torch

from metaloom.models.metrics.bootstrap import bootstrapped
from metaloom.models.metrics.retrieval import (
    leaders,
    match_ranks,
    rank_metrics,
    reranked_match_ranks,
    shortlisted,
)


def test_a_worked_case():
    scores = torch.tensor([[9.0, 1, 2, 3], [5, 5, 5, 5], [1, 2, 3, 4], [0, torch.nan, 1, 2]])
    matches = torch.tensor([[1, 0, 0, 0], [0, 1, 0, 0], [1, 0, 1, 0], [0, 1, 0, 0]]).bool()
    assert match_ranks(scores, matches).tolist() == [1, 4, 2, 4]
    expected = {"r1": 25, "r5": 50, "r10": 75, "median_rank": 5.5, "mean_rank": 8}
    assert rank_metrics(np.array([1, 5, 6, 20])) == expected


def test_reranking_by_hand():
    first, second = torch.tensor([[4.0, 3, 2, 1]] * 3), torch.tensor([[0.0, 1, 9, 9]] * 3)
    matches = torch.eye(4, dtype=torch.bool)[:3]
    shortlist = shortlisted(first, matches, 2)
    assert reranked_match_ranks(first, second, shortlist, matches).tolist() == [2, 1, 3]
    assert leaders(first, second, shortlist, 3) == [[1, 0, 2]] * 3


@pytest.mark.parametrize("size", [0, 1, 3, 9, 20])
def test_against_sorting_with_many_ties(size):
    generator = torch.Generator().manual_seed(size)
    first, second = torch.randint(-2, 3, (2, 200, 9), generator=generator).float()
    matches = torch.rand(200, 9, generator=generator) < 0.15
    matches[torch.arange(200), torch.randint(9, (200,), generator=generator)] = True
    shortlist = shortlisted(first, matches, size)
    ranks = reranked_match_ranks(first, second, shortlist, matches).tolist()
    for a, b, match, chosen, rank in zip(
        *(t.tolist() for t in (first, second, matches, shortlist)), ranks, strict=True
    ):
        by_first = sorted(zip((-score for score in a), match, range(9), strict=True))
        assert [entry[:2] for entry in by_first if chosen[entry[2]]] == [
            entry[:2] for entry in by_first[:size]
        ]
        inside = sorted((-b[i], match[i]) for i in range(9) if chosen[i])
        order = inside + [entry for entry in by_first if not chosen[entry[2]]]
        assert rank == 1 + [entry[1] for entry in order].index(True)


def test_the_interval_of_a_mean_is_near_the_normal_one_and_repeats_of_a_video_do_not_narrow_it():
    hits = np.arange(400) < 120
    single = bootstrapped(lambda rows: {"mean": hits[rows].mean()}, range(400))
    repeated = bootstrapped(lambda rows: {"mean": hits[rows // 5].mean()}, np.arange(2000) // 5)
    half = 1.96 * (0.3 * 0.7 / 400) ** 0.5
    assert single.values == {"mean": 0.3}
    assert single.intervals["mean"] == pytest.approx((0.3 - half, 0.3 + half), abs=0.006)
    assert repeated.intervals["mean"] == pytest.approx(single.intervals["mean"])
