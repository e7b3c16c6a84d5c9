"""Retrieval in both directions, from its rankings: recalls, predictions, and examples for the report."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from metaloom.datasets.media.clips import ClipSampling
from metaloom.datasets.sampling import at_most
from metaloom.datasets.storage.dataset import MediaDataset
from metaloom.engine.evaluation.evaluator import ReportExample, Scores
from metaloom.engine.evaluation.outputs import picture_address
from metaloom.models.metrics.bootstrap import bootstrapped
from metaloom.models.metrics.ranking import Ranking

RECALL_AT = (1, 5, 10)
RECALLS = [f"{direction}_r{k}" for direction in ("t2v", "v2t") for k in RECALL_AT]
RANKS = ["t2v_median_rank", "t2v_mean_rank", "v2t_median_rank", "v2t_mean_rank"]
RANK_METRICS = [*RECALLS, *RANKS]
TOP = 5
"""How many leading candidates a prediction names."""
_EXAMPLES, _THUMBNAIL = 4, 96

Figures = dict[str, float]


@dataclass(frozen=True)
class RetrievalSet:
    """Texts, and the gallery of images or clips that they describe."""

    texts: Sequence[str]
    owners: np.ndarray
    """Each text's place in the gallery."""
    keys: Sequence[str]
    media: np.ndarray
    """The image or video that each gallery item shows."""

    def scores(self, t2v: Ranking, v2t: Ranking, as_reported: Callable[[Figures], Figures] = dict) -> Scores:
        """An item without texts is no query, but is still a wrong answer to the other items' texts."""
        asked = np.unique(self.owners)
        t2v_ranks, v2t_ranks = t2v.ranks.numpy(), v2t.ranks.numpy()[asked]
        scores = recall_scores(t2v_ranks, self.media[self.owners], v2t_ranks, self.media[asked], as_reported)
        scores.values |= {"queries": len(self.texts), "gallery": len(self.keys)}
        scores.predictions = [
            {"evaluation": "t2v", "key": self.keys[owner], "text": text} | outcome(t2v, number, self.keys)
            for number, (text, owner) in enumerate(zip(self.texts, self.owners, strict=True))
        ] + [{"evaluation": "v2t", "key": self.keys[item]} | outcome(v2t, item, self.texts) for item in asked]
        return scores


def outcome(ranking: Ranking, query: int, names: Sequence[str]) -> dict[str, object]:
    """A query's rank, and its leading candidates by name."""
    top = ranking.leaders[query, :TOP].tolist()
    return {"rank": int(ranking.ranks[query]), "top": [names[candidate] for candidate in top]}


def rank_metrics(ranks: np.ndarray) -> Figures:
    recalls = {f"r{k}": 100 * float((ranks <= k).mean()) for k in RECALL_AT}
    return recalls | {"median_rank": float(np.median(ranks)), "mean_rank": float(ranks.mean())}


def recall_scores(
    t2v: np.ndarray,
    text_media: np.ndarray,
    v2t: np.ndarray,
    item_media: np.ndarray,
    as_reported: Callable[[Figures], Figures],
) -> Scores:
    """From the ranks of each direction's queries, with the image or video that each belongs to.

    That is resampled with all its queries, so a figure made by `as_reported` may span both directions.
    """
    ranks = np.concatenate([t2v, v2t])

    def measure(rows: np.ndarray) -> Figures:
        figures: Figures = {}
        for direction, own in (("t2v", rows[rows < len(t2v)]), ("v2t", rows[rows >= len(t2v)])):
            figures |= {f"{direction}_{name}": value for name, value in rank_metrics(ranks[own]).items()}
        return as_reported(figures)

    return bootstrapped(measure, np.concatenate([text_media, item_media]).tolist())


def chance_rsum(captions: np.ndarray) -> float:
    """The expected sum of the recalls under random scores, from how many captions each image has."""
    total, recalls = int(captions.sum()), 0.0
    for k in RECALL_AT:
        drawn = min(k, total)
        misses = [math.comb(total - own, drawn) / math.comb(total, drawn) for own in captions.tolist() if own]
        recalls += min(k / len(captions), 1) + 1 - sum(misses) / len(misses)
    return 100 * recalls


def retrieval_examples(dataset: MediaDataset, indices: list[int], scores: Scores) -> list[ReportExample]:
    queries = [row for row in scores.predictions if row["evaluation"] == "t2v"]
    if not queries:
        return []
    queries = [queries[place] for place in at_most(_EXAMPLES, len(queries))]
    wanted = {key for query in queries for key in (query["key"], *query["top"])}
    index_of = {key: index for index in reversed(indices) if (key := dataset.key(index)) in wanted}

    def thumbnail(key: str) -> str:
        sampling = ClipSampling(1 if dataset.is_images else 2, _THUMBNAIL, "center")
        return picture_address(
            np.hstack(list(dataset.read_clip(dataset.sample(index_of[key]), sampling).frames))
        )

    return [
        ReportExample(
            "Top retrievals",
            query["text"],
            [f"Its own, {query['key']}, is at rank {query['rank']}."],
            [
                (f"{place}. {key}{' ✓' * (key == query['key'])}", thumbnail(key))
                for place, key in enumerate(query["top"], 1)
            ],
        )
        for query in queries
    ]
