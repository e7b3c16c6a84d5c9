"""Ranks texts against a gallery of clips: all pairs by embedding, and chosen pairs by fusion."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from metaloom.datasets.loader.source import Loaded
from metaloom.datasets.video_text.batch import pad_texts
from metaloom.datasets.video_text.gallery import GalleryItem, GallerySource
from metaloom.datasets.video_text.tokenizer import Tokenizer, Tokens
from metaloom.engine.evaluation.evaluator import Evaluator
from metaloom.engine.evaluation.spool import Spool
from metaloom.models.metrics.ranking import Ranking, ScoreTable
from metaloom.models.metrics.retrieval import TOP
from metaloom.models.tasks.pretrain.evaluation.config import EvaluationSettings
from metaloom.models.tasks.pretrain.evaluation.pair_model import PairModel
from metaloom.models.tasks.pretrain.model.model import VideoLanguageModel

_TEXTS_PER_SAMPLE = 4
"""A batch of texts or pairs is this many times a batch of clips, as in training."""

Wordings = Sequence[Tokens]
"""One text, said in one way or in several (a class in each template), whose scores are averaged."""


class Rankings(NamedTuple):
    final: Ranking
    before_fusion: Ranking | None = None


class GalleryScorer:
    """A clip's embedding and tokens stay with the rank that made them, and that rank scores it."""

    def __init__(
        self,
        model: VideoLanguageModel,
        evaluator: Evaluator,
        settings: EvaluationSettings,
        match_temperature: float,
    ) -> None:
        self.model, self.evaluator, self.settings = PairModel(model, match_temperature), evaluator, settings
        self.shortlist: int | None = None
        """None for exhaustive fusion."""
        if not self.model.can_match:
            self.shortlist = 0
        elif self.model.can_embed and settings.shortlist != "all":
            self.shortlist = settings.shortlist
        self.adds_logits = self.model.can_embed and settings.rerank_by == "both"
        self.embeddings, self.tokens = Spool(), Spool()
        self._fusion_passes = 0

    def encode_gallery(self, name: str, source: GallerySource) -> None:
        """Sets `items` to the clips that can be read, and `unreadable` to the rest."""

        def encode(loaded: Loaded) -> list[int]:
            indices, by_view = torch.tensor(loaded.indices), (-1, source.views)
            embeddings, tokens = self.model.encode_videos(loaded.data.flatten(0, 1))
            if embeddings is not None:
                self.embeddings.append(indices, embeddings.unflatten(0, by_view).mean(1))
            if self.shortlist != 0:
                self.tokens.append(indices, tokens.unflatten(0, by_view))
            return loaded.indices

        batches, self.unreadable = self.evaluator.map_source(
            name, source, sorted(source.items), self.settings.batch, encode
        )
        self.items: list[GalleryItem] = [source.items[index] for indices in batches for index in indices]

    def rank(
        self,
        texts: Sequence[Wordings],
        tokenizer: Tokenizer,
        matches: Callable[[Tensor], Tensor],
        both_ways: bool,
    ) -> list[Rankings]:
        """The texts for each clip; then, if `both_ways`, the clips for each text.

        `matches` takes places in `items` [n], and gives [n, texts].
        """
        evaluator, size = self.evaluator, self.shortlist
        pairs = _PairScores(self, texts, tokenizer)
        table = ScoreTable((len(self.items), len(texts)), pairs.own_logits, matches)
        first = table.rank(evaluator, max(TOP, size or 0), both_ways) if self.model.can_embed else []
        if size == 0:
            return list(map(Rankings, first))
        if size is None:
            fused = pairs.fuse_all()
            final = replace(table, own_rows=lambda: fused).rank(evaluator, TOP, both_ways)
        else:
            final = _reranked(first, size, pairs)
        self._fusion_passes += sum(evaluator.ranks.collect(lambda: pairs.own_fusion_passes))
        return list(map(Rankings, final, first or (None, None)))

    def protocol(self) -> dict[str, object]:
        return {
            "shortlist": "all" if self.shortlist is None else self.shortlist,
            "clips": self.settings.clips,
            "ranked_by": "vtc" if self.shortlist == 0 else "vtm + vtc" if self.adds_logits else "vtm",
            "fusion_passes": self._fusion_passes,
        }


class _PairScores:
    """Some texts against a gallery. Each distinct text is scored once, so equal texts get equal scores."""

    def __init__(self, gallery: GalleryScorer, texts: Sequence[Wordings], tokenizer: Tokenizer) -> None:
        self._gallery, self._model, self._evaluator = gallery, gallery.model, gallery.evaluator
        self._pad_id, self._batch = tokenizer.pad_id, gallery.settings.batch * _TEXTS_PER_SAMPLE
        self._clip_indices = torch.tensor([item.index for item in gallery.items])
        self.own_fusion_passes = 0

        keys = [tuple(wording.key for wording in text) for text in texts]
        distinct = dict(zip(keys, texts, strict=True))
        by_length = sorted(distinct, key=lambda key: sum(map(len, key)))  # Which saves padding.
        numbers = {key: number for number, key in enumerate(by_length)}
        self._distinct_of = torch.tensor([numbers[key] for key in keys])
        self._wordings = [wording for key in by_length for wording in distinct[key]]
        self._wordings_of = torch.arange(len(self._wordings)).view(len(distinct), -1)
        if self._model.can_embed:
            embeddings = torch.cat(self._evaluator.map_items(self._wordings, self._batch, self._embed))
            self._embeddings = self._evaluator.machine.take(
                embeddings.unflatten(0, (len(distinct), -1)).mean(1)
            )

    def own_logits(self) -> Iterator[tuple[Tensor, Tensor]]:
        """This rank's clips [n], by their places in the gallery, with their `vtc` logits [n, texts]."""
        for clips, logits in self._own_distinct_logits():
            yield clips, logits[:, self._distinct_of]

    def fuse_all(self) -> Spool:
        """As `own_logits`, with the re-ranking scores."""
        rows = Spool()

        def fuse_own() -> None:
            for clips, scores in self._fuse_own(lambda _: (slice(None), slice(None))):
                rows.append(clips, scores[:, self._distinct_of])

        self._evaluator.ranks.collect(fuse_own)
        return rows

    def fuse(self, clips: Tensor, texts: Tensor) -> Tensor:
        """The re-ranking scores [P] of some pairs."""
        clips, order = clips.sort()
        texts = self._distinct_of[texts[order]]

        def span(own: Tensor) -> slice:
            return slice(*torch.searchsorted(clips, torch.stack([own[0], own[-1] + 1])).tolist())

        def wanted(own: Tensor) -> tuple[Tensor, Tensor]:
            return clips[span(own)] - own[0], texts[span(own)]

        def fuse_own() -> list[tuple[slice, Tensor]]:
            return [(span(own), scores[wanted(own)]) for own, scores in self._fuse_own(wanted)]

        fused = torch.empty(len(clips))
        for by_batch in self._evaluator.ranks.collect(fuse_own):
            for pairs, scores in by_batch:
                fused[order[pairs]] = scores
        return fused

    def _fuse_own(self, wanted: Callable[[Tensor], Any]) -> Iterator[tuple[Tensor, Tensor]]:
        """Each batch of this rank's clips, with scores [n, distinct texts], valid where `wanted` points."""
        logits = self._own_distinct_logits()
        for indices, tokens in self._gallery.tokens:
            clips, scores = self._places(indices), torch.zeros(len(indices), len(self._wordings_of))
            is_wanted = torch.zeros_like(scores, dtype=torch.bool)
            is_wanted[wanted(clips)] = True
            texts, rows = is_wanted.T.nonzero().T
            scores[rows, texts] = self._match(tokens, rows, texts)
            yield clips, scores + next(logits)[1] if self._gallery.adds_logits else scores

    def _match(self, tokens: Tensor, rows: Tensor, texts: Tensor) -> Tensor:
        """[P] for pairs of a row of `tokens` [n, views, ...] and a text: the mean over views and wordings."""
        take, wordings = self._evaluator.machine.take, self._wordings_of[texts].T
        pairs = torch.stack([rows.repeat(len(wordings)), wordings.flatten()], dim=1)
        views, scores = take(tokens).unbind(1), torch.empty(len(pairs))
        for start in range(0, len(pairs), self._batch):
            video_rows, numbers = pairs[start : start + self._batch].T
            numbers, text_rows = numbers.unique(return_inverse=True)
            padded = pad_texts([self._wordings[number] for number in numbers.tolist()], self._pad_id)
            with self._evaluator.computing():
                inputs = take((padded, video_rows, text_rows))
                by_view = torch.stack([self._model.match(view, *inputs) for view in views])
                scores[start : start + self._batch] = by_view.mean(0)
        self.own_fusion_passes += len(pairs) * len(views)
        return scores.view(wordings.shape).mean(0)

    def _embed(self, wordings: Sequence[Tokens]) -> Tensor:
        return self._model.embed_texts(self._evaluator.machine.take(pad_texts(wordings, self._pad_id))).cpu()

    def _own_distinct_logits(self) -> Iterator[tuple[Tensor, Tensor]]:
        for indices, embeddings in self._gallery.embeddings:
            with self._evaluator.computing():
                logits = self._model.logits(self._evaluator.machine.take(embeddings), self._embeddings)
            yield self._places(indices), logits.cpu()

    def _places(self, indices: Tensor) -> Tensor:
        """Where a batch is in the gallery. Its clips are neighbours there."""
        return torch.searchsorted(self._clip_indices, indices)


def _reranked(rankings: Sequence[Ranking], size: int, pairs: _PairScores) -> list[Ranking]:
    """Both directions are fused at once, since they share many of their pairs."""
    shortlists = [ranking.leaders[:, :size] for ranking in rankings]
    wanted = [
        torch.stack([torch.arange(len(own)).repeat_interleave(own.shape[1]), own.flatten()])
        for own in shortlists
    ]
    wanted[1:] = [text_and_clip.flip(0) for text_and_clip in wanted[1:]]
    scores = pairs.fuse(*torch.cat(wanted, dim=1)).split([own.numel() for own in shortlists])
    return [
        ranking.reranked(own.view(len(ranking.ranks), -1))
        for ranking, own in zip(rankings, scores, strict=True)
    ]
