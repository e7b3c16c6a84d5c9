"""Zero-shot classification: each class name, put into templates, is scored against each clip."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from metaloom.datasets.caption_files.tables import read_rows
from metaloom.datasets.errors import InputError, did_you_mean
from metaloom.datasets.gallery import GalleryItem
from metaloom.datasets.text_files import read_text
from metaloom.datasets.tokenizer import Tokenizer, Tokens
from metaloom.engine.evaluation import Scores
from metaloom.models.evaluations.scoring import GalleryScorer
from metaloom.models.metrics.bootstrap import bootstrapped
from metaloom.models.metrics.ranking import leaders, reranked_match_ranks

METRICS = ("class_accuracy", "class_top5_accuracy", "class_mean_accuracy")


@dataclass(frozen=True)
class Classes:
    path: Path
    names: list[str]
    numbers: dict[str, int]
    """A class's place in `names`, by its name or its label, in lower case."""

    @classmethod
    def read(cls, path: Path) -> "Classes":
        """A name per line, labelled 0, 1, 2 and so on; or a name and its number, in either order."""
        text = read_text(path)
        lines = [
            (number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip(" \t,;|")
        ]
        labelled = _numbered_rows(text, path, len(lines))
        rows = labelled or [(line, name, str(place)) for place, (line, name) in enumerate(lines)]
        if len(rows) < 2:
            raise InputError(f"{path} names fewer than two classes. Write one class name per line.")
        numbers: dict[str, int] = {}
        for place, (line, name, _) in enumerate(rows):
            if numbers.setdefault(name.casefold(), place) != place:
                raise InputError(f"{path}, line {line}: '{name}' is listed twice. Remove one.")
        for place, (line, _, label) in enumerate(rows):
            if numbers.setdefault(label, place) != place and labelled:
                raise InputError(f"{path}, line {line}: two classes have the label {label}. Change one.")
        return cls(path, [name for _, name, _ in rows], numbers)

    def number_of(self, item: GalleryItem) -> int:
        label = next((caption.label for caption in item.captions if caption.label is not None), None)
        if label is None:
            raise InputError(f"{item.sample.key} has no class. Give its captions a `label`.")
        if label.casefold() not in self.numbers:
            hint = did_you_mean(label, self.names) or " Add it."
            raise InputError(f"{self.path} has no class '{label}', the label of {item.sample.key}.{hint}")
        return self.numbers[label.casefold()]


def _numbered_rows(text: str, path: Path, lines: int) -> list[tuple[int, str, str]]:
    """(line, name, label) for a table with a column of numbers, below any title or header."""
    for separator in "\t,;|":
        rows = read_rows(text, separator, str(path)) if separator in text else []
        is_numbered = [len(row.cells) == 2 and any(map(_is_number, row.cells)) for row in rows]
        if 2 * sum(is_numbered) < lines or sum(is_numbered) < 2:
            continue
        first = is_numbered.index(True)
        if False in is_numbered[first:]:
            line = rows[is_numbered.index(False, first)].line
            raise InputError(f"{path}, line {line}: expected a class name and its number, as on other lines.")
        label = int(all(_is_number(row.cells[1]) for row in rows[first:]))
        return [(row.line, row.cells[1 - label], row.cells[label]) for row in rows[first:]]
    return []


def _is_number(cell: str) -> bool:
    return re.fullmatch(r"-?\d+", cell) is not None


def classify(
    scorer: GalleryScorer,
    classes: Classes,
    templates: tuple[str, ...],
    tokenizer: Tokenizer,
    encode: Callable[[str], Tokens],
) -> Scores:
    truth = np.array([classes.number_of(item) for item in scorer.items])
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
    scores.protocol |= {"classes": len(classes.names), "templates": list(templates)}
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
