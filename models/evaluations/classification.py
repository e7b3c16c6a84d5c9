"""Zero-shot classification: each class name, put into templates, is scored against each clip."""

from collections.abc import Callable

import numpy as np
import torch

from metaloom.datasets.captions.class_names import ClassNames
from metaloom.datasets.video_text.gallery import GalleryItem
from metaloom.datasets.video_text.tokenizer import Tokenizer, Tokens
from metaloom.engine.evaluation.evaluator import Scores
from metaloom.errors import InputError
from metaloom.models.metrics.bootstrap import bootstrapped
from metaloom.models.metrics.retrieval import leaders, reranked_match_ranks
from metaloom.models.tasks.pretrain.evaluation.scoring import GalleryScorer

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
