"""All of a set's captions against all of its images."""

from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor

from metaloom.datasets.loader.source import Loaded
from metaloom.engine.evaluation.evaluator import (
    Evaluator,
    ReportExample,
    Scores,
    Validation,
    nothing_to_evaluate,
)
from metaloom.models.metrics.retrieval import METRICS, chance_rsum, match_ranks, recall_scores
from metaloom.models.tasks.pretrain.evaluation.examples import retrieval_examples
from metaloom.models.tasks.retrieval.config import EvaluationSettings
from metaloom.models.tasks.retrieval.data import CaptionedImages, PictureCaptions, reading_problems
from metaloom.models.tasks.retrieval.model import RetrievalModel
from metaloom.models.tasks.retrieval.sentences import split_words
from metaloom.models.tasks.retrieval.sources import CaptionsAlone, ImagesAlone

_LEADERS = 5


class RetrievalValidation(Validation):
    def __init__(self, name: str, data: CaptionedImages, settings: EvaluationSettings) -> None:
        self._name, self._data, self._settings = name, data, settings

    def metric_names(self) -> Collection[str]:
        return ["score", *METRICS]

    def check_files(self) -> list[str]:
        return reading_problems([self._data])

    def evaluate(self, model: RetrievalModel, evaluator: Evaluator) -> Scores:
        name, data, batch = self._name, self._data, self._settings.batch

        def encode(loaded: Loaded) -> tuple[list[int], Tensor]:
            return loaded.indices, model.encode_images(loaded.data).cpu()

        encoded, bad = evaluator.map_source(name, ImagesAlone(data), self._gallery(), batch, encode)
        gallery = [index for indices, _ in encoded for index in indices]
        blocks = [block.to(evaluator.machine.device) for _, block in encoded]

        def compare(loaded: Loaded) -> tuple[list[int], list[str], Tensor]:
            sentences = model.encode_sentences(loaded.data)
            rows = torch.cat([model.compare(sentences, block) for block in blocks], 1)
            return loaded.indices, loaded.data, rows.cpu()

        wanted = np.flatnonzero(np.isin(data.owners, data.owners[gallery])).tolist()
        compared, bad_captions = evaluator.map_source(name, CaptionsAlone(data), wanted, batch, compare)
        bad += bad_captions
        if not compared:
            raise nothing_to_evaluate(name, bad)
        queries = [index for indices, _, _ in compared for index in indices]
        texts = [text for _, own, _ in compared for text in own]
        scores = self._ranked(torch.cat([rows for _, _, rows in compared]), queries, texts, gallery)

        architecture = model.architecture
        scores.values |= {"queries": len(queries), "gallery": len(gallery)}
        scores.protocol = {
            "similarity": architecture.similarity,
            **({"size": architecture.size, "crop": "center"} if architecture.vision else {}),
            "limit": self._settings.limit,
            "queries_cut_short": sum(len(split_words(text)) > architecture.text.max_words for text in texts),
            "ties": "count against the model",
        }
        scores.leave_out(name, bad)
        return scores

    def examples(self, model: RetrievalModel, evaluator: Evaluator, scores: Scores) -> list[ReportExample]:
        if not isinstance(data := self._data, PictureCaptions):
            return []
        return evaluator.ranks.on_first(lambda: retrieval_examples(data.dataset, self._gallery(), scores))

    def _gallery(self) -> list[int]:
        """An image goes by the index of its first caption."""
        return sorted(np.unique(self._data.owners, return_index=True)[1].tolist())[: self._settings.limit]

    def _ranked(self, table: Tensor, queries: list[int], texts: list[str], gallery: list[int]) -> Scores:
        """`table` is [queries, gallery]."""
        owners, images = self._data.owners[queries], self._data.owners[gallery]
        matches = torch.from_numpy(owners[:, None] == images)
        # An image none of whose captions could be read is still a wrong answer to the others.
        asked = matches.any(0).numpy()
        t2v, v2t = match_ranks(table, matches).numpy(), match_ranks(table.T, matches.T).numpy()
        scores = recall_scores(t2v, owners, v2t[asked], images[asked])
        scores.values["score"] = scores.values["rsum"]
        scores.values["chance_rsum"] = chance_rsum(matches.sum(0).numpy())

        keys = [self._data.key(index) for index in gallery]
        columns = matches.byte().argmax(1).tolist()
        for text, column, rank, top in zip(texts, columns, t2v.tolist(), _leaders(table, keys), strict=True):
            scores.predictions.append(_row("t2v", keys[column], rank, top) | {"text": text})
        for column, top in enumerate(_leaders(table.T, texts)):
            if asked[column]:
                scores.predictions.append(_row("v2t", keys[column], int(v2t[column]), top))
        return scores


def _leaders(table: Tensor, names: list[str]) -> list[list[str]]:
    best = table.topk(min(_LEADERS, len(names))).indices.tolist()
    return [[names[column] for column in row] for row in best]


def _row(direction: str, key: str, rank: int, top: list[str]) -> dict[str, Any]:
    return {"evaluation": direction, "key": key, "rank": rank, "top": top}
