"""Ranks a table of scores that no process holds whole, with the same result however it is divided.

A tie, or a score that is not a number, never counts in the model's favour.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import reduce

import torch
from torch import Tensor

from metaloom.engine.evaluation.evaluator import Evaluator

_BLOCK_CELLS = 1 << 19
_LAST = torch.iinfo(torch.int64).min
_NO_MATCH, _NUMBER = 1 << 31, (1 << 31) - 1


@dataclass(frozen=True)
class Ranking:
    ranks: Tensor
    """[queries]: the place, from 1, of each query's best match."""
    leaders: Tensor
    """[queries, kept]: its first candidates, in order."""
    is_match: Tensor
    """[queries, kept]: which of those match it."""

    @classmethod
    def from_keys(cls, ranks: Tensor, keys: Tensor) -> "Ranking":
        return cls(ranks, _NUMBER - (keys & _NUMBER), keys & _NO_MATCH == 0)

    def reranked(self, scores: Tensor) -> "Ranking":
        """Reorders the first leaders by `scores` [queries, shortlist]. The rest keep their places."""
        size = scores.shape[1]
        order = torch.arange(self.leaders.shape[1]).repeat(len(scores), 1)
        keys = _sort_keys(scores, self.is_match[:, :size], self.leaders[:, :size])
        order[:, :size] = keys.argsort(descending=True)
        is_match = self.is_match.gather(1, order)
        ranks = torch.where(is_match.any(1), 1 + is_match.byte().argmax(1), self.ranks)
        return Ranking(ranks, self.leaders.gather(1, order), is_match)


@dataclass(frozen=True)
class ScoreTable:
    """Each process has some of its rows."""

    shape: tuple[int, int]
    own_rows: Callable[[], Iterable[tuple[Tensor, Tensor]]]
    """Gives row numbers [n] with their float32 scores [n, columns], and the same ones on every call."""
    matches: Callable[[Tensor], Tensor]
    """Row numbers [n] -> [n, columns], true for the right pairs."""

    def rank(self, evaluator: Evaluator, keep: int, both_ways: bool = True) -> list[Ranking]:
        """With each row as a query; then, if `both_ways`, each column. All processes get the same."""
        queries_by_way, candidates_by_way = self.shape[: 1 + both_ways], self.shape[::-1][: 1 + both_ways]
        count, keep = sum(queries_by_way), min(keep, max(candidates_by_way))

        def find_best() -> tuple[Tensor, Tensor]:
            best_match, leaders = torch.full((count,), _LAST), torch.full((count, keep), _LAST)
            for queries, keys, matches in self._blocks(evaluator, both_ways):
                best_match[queries] = best_match[queries].maximum(keys.where(matches, _LAST).amax(1))
                leaders[queries] = merge(leaders[queries], keys)
            return best_match, leaders

        def merge(keys: Tensor, others: Tensor) -> Tensor:
            return torch.cat([keys, others], dim=1).topk(keep).values

        def count_ahead() -> Tensor:
            ahead = torch.zeros(count, dtype=torch.int64)
            for queries, keys, _ in self._blocks(evaluator, both_ways):
                ahead[queries] += (keys > best_match[queries, None]).sum(1)
            return ahead

        own_best, own_leaders = zip(*evaluator.ranks.collect(find_best), strict=True)
        best_match, leaders = reduce(torch.maximum, own_best), reduce(merge, own_leaders)
        ranks = 1 + reduce(torch.add, evaluator.ranks.collect(count_ahead))
        ways = zip(ranks.split(queries_by_way), leaders.split(queries_by_way), candidates_by_way, strict=True)
        return [Ranking.from_keys(own_ranks, keys[:, :most]) for own_ranks, keys, most in ways]

    def _blocks(self, evaluator: Evaluator, both_ways: bool) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Queries [q], with the sort keys and the matches [q, c] of some of their candidates.

        As queries, the columns are numbered on from the last row.
        """
        columns, size = torch.arange(self.shape[1]), max(1, _BLOCK_CELLS // self.shape[1])
        for own in self.own_rows():
            evaluator.stop_if_asked()
            for rows, scores in zip(*(tensor.split(size) for tensor in own), strict=True):
                matches = self.matches(rows)
                yield rows, _sort_keys(scores, matches, columns), matches
                if both_ways:
                    yield self.shape[0] + columns, _sort_keys(scores, matches, rows[:, None]).T, matches.T


def rank_by_dual_softmax(
    logits: ScoreTable, cosines: Callable[[Tensor], Tensor], evaluator: Evaluator, keep: int
) -> list[Ranking]:
    """Both ways, by each cosine times its logit's softmax over all queries (Cheng et al., CAMoE, 2021)."""

    def column_totals() -> Tensor:
        # In double precision, so that how the rows are divided over ranks is lost in the rounding.
        totals = torch.full((logits.shape[1],), -torch.inf, dtype=torch.float64)
        return reduce(torch.logaddexp, (own.double().logsumexp(0) for _, own in logits.own_rows()), totals)

    def table(totals: Callable[[Tensor], Tensor]) -> ScoreTable:
        def own_rows() -> Iterator[tuple[Tensor, Tensor]]:
            for rows, own in logits.own_rows():
                cosine = cosines(own)
                # In the order of the products, which themselves would underflow into ties.
                yield rows, cosine.sign() / (1 - cosine.abs().log() - (own - totals(own)))

        return replace(logits, own_rows=own_rows)

    over_rows = reduce(torch.logaddexp, evaluator.ranks.collect(column_totals)).float()
    [rows] = table(lambda _: over_rows).rank(evaluator, keep, both_ways=False)
    return [rows, table(lambda own: own.logsumexp(1, keepdim=True)).rank(evaluator, keep)[1]]


def _sort_keys(scores: Tensor, matches: Tensor, candidates: Tensor) -> Tensor:
    """Distinct integers that order a query's candidates: by score, then matches last, then by number."""
    scores = scores.where(~scores.isnan(), torch.where(matches, -torch.inf, torch.inf))
    bits = scores.view(torch.int32)
    # A float's bits, read as a sign and a magnitude, are in the order of its values.
    ordered = torch.where(bits < 0, -(bits & _NUMBER), bits)
    return (ordered.long() << 32) | (~matches * _NO_MATCH) | (_NUMBER - candidates)
