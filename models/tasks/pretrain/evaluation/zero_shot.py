"""Retrieval in both directions, and classification by the names of classes."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from metaloom.datasets.captions.class_names import ClassNames
from metaloom.datasets.video_text.gallery import GalleryItem
from metaloom.datasets.video_text.tokenizer import Tokenizer, Tokens
from metaloom.engine.evaluation.evaluator import Scores
from metaloom.errors import InputError
from metaloom.models.metrics.bootstrap import bootstrapped
from metaloom.models.metrics.retrieval import (
    leaders,
    match_ranks,
    rank_metrics,
    reranked_match_ranks,
)
from metaloom.models.tasks.pretrain.evaluation.config import EvaluationSettings
from metaloom.models.tasks.pretrain.evaluation.scoring import GalleryScorer

_LEADERS = 5


def retrieve(
    scorer: GalleryScorer, settings: EvaluationSettings, tokenizer: Tokenizer, encode: Callable[[str], Tokens]
) -> Scores:
    captions = [[caption.text for caption in item.captions] for item in scorer.items]
    if settings.paragraphs:
        captions = [[" ".join(texts)] for texts in captions]
    texts = [text for own in captions for text in own]
    owners = [column for column, own in enumerate(captions) for _ in own]
    keys = [item.sample.key for item in scorer.items]

    plain = [" ".join(text.casefold().split()) for text in texts]
    owners_of: dict[str, set[int]] = defaultdict(set)
    for text, owner in zip(plain, owners, strict=True):
        owners_of[text].add(owner)
    matches = torch.tensor(owners)[:, None] == torch.arange(len(keys))
    if settings.identical_text_matches:
        for row, text in enumerate(plain):
            matches[row, list(owners_of[text])] = True

    tokens = [encode(text) for text in texts]
    logits = scorer.encode_texts(tokens, tokenizer)
    for_texts, for_videos = scorer.shortlists(logits, matches), scorer.shortlists(logits.T, matches.T)
    fused = scorer.fuse(for_texts | for_videos.T)

    scores = Scores({"queries": len(texts), "gallery": len(keys)})
    media = [item.sample.media for item in scorer.items]
    ranks, best = _direction(
        scores, "t2v", scorer, (logits, fused, for_texts, matches), [media[o] for o in owners]
    )
    scores.predictions += [
        {"evaluation": "t2v", "key": keys[owner], "text": text, "rank": rank, "top": [keys[c] for c in top]}
        for text, owner, rank, top in zip(texts, owners, ranks, best, strict=True)
    ]
    ranks, best = _direction(scores, "v2t", scorer, (logits.T, fused.T, for_videos, matches.T), media)
    scores.predictions += [
        {"evaluation": "v2t", "key": key, "rank": rank, "top": [texts[row] for row in top]}
        for key, rank, top in zip(keys, ranks, best, strict=True)
    ]
    scores.protocol |= {
        "paragraphs": settings.paragraphs,
        "queries_cut_short": sum(text.is_cut for text in tokens),
        "recurring_captions": sum(len(owners_of[text]) > 1 for text in plain),
        "identical_text_matches": settings.identical_text_matches,
    }
    return scores


def _direction(
    scores: Scores,
    name: str,
    scorer: GalleryScorer,
    tables: tuple[Tensor, Tensor, Tensor, Tensor],
    media: list[int],
) -> tuple[list[int], list[list[int]]]:
    """Adds a direction's metrics. Returns each query's rank and its leading candidates."""
    logits, fused, shortlist, matches = tables
    ranks = reranked_match_ranks(logits, fused, shortlist, matches).numpy()
    before = match_ranks(logits, matches).numpy()

    def measure(rows: np.ndarray) -> dict[str, float]:
        figures = {f"{name}_{key}": value for key, value in rank_metrics(ranks[rows]).items()}
        if scorer.has_contrast and scorer.shortlist != 0:
            figures[f"{name}_r1_vtc"] = 100 * float((before[rows] == 1).mean())
        return figures

    scores.add(bootstrapped(measure, media))
    return ranks.tolist(), leaders(logits, fused, shortlist, _LEADERS)


METRICS = ("class_accuracy", "class_top5_accuracy", "class_mean_accuracy")


def _truth(item: GalleryItem, classes: ClassNames) -> int:
    label = next((caption.label for caption in item.captions if caption.label is not None), None)
    if label is None:
        raise InputError(f"{item.sample.key} has no class. Give its captions a `label`.")
    return classes.place_of(label, item.sample.key)


def classify(
    scorer: GalleryScorer,
    classes: ClassNames,
    templates: tuple[str, ...],
    tokenizer: Tokenizer,
    encode: Callable[[str], Tokens],
) -> Scores:
    truth = np.array([_truth(item, classes) for item in scorer.items])
    matches = torch.from_numpy(truth[:, None] == np.arange(len(classes.names)))
    texts = [encode(template.replace("{}", name)) for name in classes.names for template in templates]

    def by_class(scores: torch.Tensor) -> torch.Tensor:
        return scores.view(-1, len(templates), scores.shape[1]).mean(1).T

    logits = by_class(scorer.encode_texts(texts, tokenizer))
    shortlist = scorer.shortlists(logits, matches)
    fused = by_class(scorer.fuse(shortlist.T.repeat_interleave(len(templates), dim=0)))
    ranks = reranked_match_ranks(logits, fused, shortlist, matches).numpy()

    def measure(rows: np.ndarray) -> dict[str, float]:
        right, sizes = np.bincount(truth[rows], ranks[rows] == 1), np.bincount(truth[rows])
        figures = (
            (ranks[rows] == 1).mean(),
            (ranks[rows] <= 5).mean(),
            (right[sizes > 0] / sizes[sizes > 0]).mean(),
        )
        return dict(zip(METRICS, map(float, figures), strict=True))

    scores = bootstrapped(measure, [item.sample.media for item in scorer.items])
    scores.values["gallery"] = len(truth)
    scores.protocol |= {"classes": classes.names, "templates": list(templates)}
    scores.predictions = [
        {
            "evaluation": "classification",
            "key": item.sample.key,
            "label": classes.names[number],
            "rank": int(rank),
            "top": [classes.names[place] for place in top],
        }
        for item, number, rank, top in zip(
            scorer.items, truth, ranks, leaders(logits, fused, shortlist, 5), strict=True
        )
    ]
    return scores
