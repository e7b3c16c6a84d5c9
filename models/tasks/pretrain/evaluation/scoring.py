"""Scores texts against a gallery: all pairs by embedding, and chosen pairs by fusion."""

import torch
from torch import Tensor

from metaloom.datasets.loader.source import Loaded
from metaloom.datasets.video_text.batch import pad_texts
from metaloom.datasets.video_text.gallery import GalleryItem, GallerySource
from metaloom.datasets.video_text.tokenizer import Tokenizer, Tokens
from metaloom.engine.evaluation.evaluator import Evaluator
from metaloom.models.metrics.retrieval import shortlisted
from metaloom.models.tasks.pretrain.evaluation.config import EvaluationSettings
from metaloom.models.tasks.pretrain.model.model import VideoLanguageModel

_TEXTS_PER_SAMPLE = 4
"""A batch of texts or pairs is this many times a batch of clips, as in training."""


class GalleryScorer:
    """Video tokens stay with the rank that made them, and that rank does their fusion."""

    def __init__(
        self,
        model: VideoLanguageModel,
        evaluator: Evaluator,
        settings: EvaluationSettings,
        match_temperature: float,
    ) -> None:
        self._model, self._evaluator, self._settings = model, evaluator, settings
        self._match_temperature = match_temperature
        self.has_contrast = "contrast" in model.heads
        self.shortlist: int | None = None
        """None for exhaustive fusion."""
        if "match" not in model.heads:
            self.shortlist = 0
        elif self.has_contrast and settings.shortlist != "all":
            self.shortlist = settings.shortlist
        self.fusion_passes = 0

    def encode_gallery(self, name: str, source: GallerySource) -> None:
        """Sets `items` to the clips that can be read, and `unreadable` to the rest."""
        own_tokens: list[tuple[list[int], Tensor]] = []

        def encode(loaded: Loaded) -> tuple[list[int], Tensor | None]:
            tokens = self._model.encode_video(loaded.data.flatten(0, 1))
            if self.shortlist != 0:
                own_tokens.append((loaded.indices, tokens.unflatten(0, (-1, source.views)).cpu()))
            if not self.has_contrast:
                return loaded.indices, None
            return loaded.indices, self._model.contrast.embed_video(tokens).unflatten(
                0, (-1, source.views)
            ).mean(1).cpu()

        batches, self.unreadable = self._evaluator.map_source(
            name, source, list(source.items), self._settings.batch, encode
        )
        columns = {index: column for column, index in enumerate(i for indices, _ in batches for i in indices)}
        self.items: list[GalleryItem] = [source.items[index] for index in columns]
        self._own_tokens = [(torch.tensor([columns[i] for i in indices]), t) for indices, t in own_tokens]
        self._video_embeddings = [embeddings for _, embeddings in batches if embeddings is not None]

    def encode_texts(self, texts: list[Tokens], tokenizer: Tokenizer) -> Tensor:
        """The `vtc` logits [texts, gallery], or zeros without that head. Equal texts get equal scores."""
        distinct = sorted(
            {text.ids.tobytes(): text for text in texts}.values(), key=lambda text: len(text.ids)
        )
        rows = {text.ids.tobytes(): row for row, text in enumerate(distinct)}
        self._row_of_text = torch.tensor([rows[text.ids.tobytes()] for text in texts])
        self._lengths = torch.tensor([len(text.ids) for text in distinct])
        self._starts = self._lengths.cumsum(0) - self._lengths
        self._logits = torch.zeros(len(distinct), len(self.items))
        self._evaluator.ranks.collect(lambda: self._encode_distinct(distinct, tokenizer))
        return self._logits[self._row_of_text]

    def _encode_distinct(self, texts: list[Tokens], tokenizer: Tokenizer) -> None:
        """Every rank does this for itself, which costs less than sending the tokens around."""
        machine, size, tokens = self._evaluator.machine, self._settings.batch * _TEXTS_PER_SAMPLE, []
        videos = machine.take(torch.cat(self._video_embeddings)) if self.has_contrast else None
        for start in range(0, len(texts), size):
            with self._evaluator.computing():
                batch = machine.take(pad_texts(texts[start : start + size], tokenizer.pad_id))
                encoded = self._model.text(batch)
                tokens.append(encoded[batch.present].cpu())
                if videos is not None:
                    embeddings = self._model.contrast.embed_text(encoded, batch.present)
                    self._logits[start : start + size] = self._model.contrast.logits(embeddings, videos)
        self._text_tokens = torch.cat(tokens)

    def fuse(self, wanted: Tensor) -> Tensor:
        """The re-ranking scores [texts, gallery], where `wanted` is true, and NaN where not computed."""
        distinct = torch.zeros_like(self._logits).index_add_(0, self._row_of_text, wanted.float()) > 0
        scores = torch.full_like(self._logits, torch.nan)
        for by_batch in self._evaluator.ranks.collect(lambda: self._fuse_own(distinct)):
            for rows, columns, values in by_batch:
                scores[rows, columns] = values
        self.fusion_passes += int(distinct.sum()) * self._settings.clips
        scores /= self._match_temperature
        return (scores + self._logits if self._settings.rerank_by == "both" else scores)[self._row_of_text]

    def _fuse_own(self, wanted: Tensor) -> list[tuple[Tensor, Tensor, Tensor]]:
        take, results = self._evaluator.machine.take, []
        for columns, tokens in self._own_tokens:
            views, pairs, values = take(tokens).unbind(1), wanted[:, columns].nonzero(), []
            if not len(pairs):
                continue
            for chunk in pairs.split(self._settings.batch * _TEXTS_PER_SAMPLE):
                rows, texts = chunk[:, 0].unique(return_inverse=True)
                places = torch.arange(int(self._lengths[rows].max()))
                present = places < self._lengths[rows, None]
                text = self._text_tokens[(self._starts[rows, None] + places) * present]
                with self._evaluator.computing():
                    inputs = take((text, present, chunk[:, 1], texts))
                    values.append(torch.stack([self._model.match(view, *inputs) for view in views]).mean(0))
            results.append((pairs[:, 0], columns[pairs[:, 1]], torch.cat(values).cpu()))
        return results

    def protocol(self) -> dict[str, object]:
        protocol = {
            "shortlist": "all" if self.shortlist is None else self.shortlist,
            "clips": self._settings.clips,
        }
        ranked_by = "vtc" if self.shortlist == 0 else "vtm"
        if self.shortlist != 0 and self.has_contrast and self._settings.rerank_by == "both":
            ranked_by = "vtm + vtc"
        return protocol | {"ranked_by": ranked_by, "fusion_passes": self.fusion_passes}

    def shortlists(self, logits: Tensor, matches: Tensor) -> Tensor:
        """[queries, candidates], true for the pairs to fuse."""
        return (
            torch.ones_like(matches)
            if self.shortlist is None
            else shortlisted(logits, matches, self.shortlist)
        )
