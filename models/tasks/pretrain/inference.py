"""A trained model, ready to embed, score, fill in blanks and write captions."""

import itertools
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from metaloom.datasets.loader.workers import Workers
from metaloom.datasets.media.clips import MediaSource, is_image, read_media
from metaloom.datasets.storage.dataset import MediaDataset
from metaloom.datasets.video_text.batch import Texts, pad_texts
from metaloom.engine.config.reading import from_keywords
from metaloom.engine.config.settings import Settings
from metaloom.engine.task import Prediction, Trained
from metaloom.errors import BadSampleError, InputError, some_of
from metaloom.models.tasks.pretrain.embedding import Embedder, Embeddings, EmbeddingSource
from metaloom.models.tasks.pretrain.evaluation.captioning import CaptionWriter, caption_problems
from metaloom.models.tasks.pretrain.evaluation.config import EvaluationSettings, InputSettings
from metaloom.models.tasks.pretrain.evaluation.validation_set import ValidationSet
from metaloom.models.tasks.pretrain.model.fusion import Pairing
from metaloom.models.tasks.pretrain.model.heads import MATCH_HEADS
from metaloom.models.tasks.pretrain.model.loading import load_weights, read_model_config
from metaloom.models.tasks.pretrain.model.model import VideoLanguageModel
from metaloom.models.tasks.pretrain.model.saved import Usage
from metaloom.models.tasks.pretrain.objectives.registry import load_teachers, objectives_named
from metaloom.models.tasks.pretrain.objectives.targets.base import VisualTarget
from metaloom.models.vision.encoder import check_size
from metaloom.torch_internals import map_tensors

logger = logging.getLogger("metaloom")

Media = MediaSource | str | os.PathLike[str]
"""An image or video file, a folder of frames, a PIL image, or uint8 RGB frames [T, H, W, 3] or [H, W, 3].

A list of pictures is the frames of one clip. A list that holds a path or a clip is several media.
"""

_TEXTS_AT_ONCE, _FRAMES_AT_ONCE = 64, 32


class _Videos(NamedTuple):
    tokens: Tensor
    """[B, T, 1 + h*w, D]"""
    prompt: str
    """The one that goes with this kind of media."""


class TrainedModel(Trained):
    """Preprocesses as training did. `frames` and `size` override that, and are seldom needed."""

    eval_settings = EvaluationSettings

    def __init__(self, folder: Path, inputs: InputSettings | None = None) -> None:
        """`inputs` stand in for what training did, except that an image stays one frame."""
        self._folder, saved = read_model_config(folder)
        self._saved, self._device, self._inputs = saved, torch.device("cpu"), inputs or InputSettings()
        self._architecture, self._tokenizer = saved.architecture, saved.tokenizer
        self._preprocessing, self._video_usage = saved.preprocessing.with_settings(self._inputs, False)

    @cached_property
    def module(self) -> VideoLanguageModel:  # type: ignore[override]
        """Loaded at first use, so that `eval` has checked its datasets by then."""
        return load_weights(self._folder, self._saved)

    def move_to(self, device: torch.device) -> None:
        self.module.to(device)
        self._device = device

    def validation(self, data: Path, settings: EvaluationSettings) -> ValidationSet:
        settings, preprocessing = settings.for_dataset(data), self._preprocessing
        self._saved.check_length(settings.max_tokens)
        dataset, heads = MediaDataset(data, settings.captions), self._architecture.heads.names()
        targets: dict[str, VisualTarget] = {}
        validation = ValidationSet(
            str(data), dataset, settings, preprocessing, self._tokenizer, heads, targets
        )
        names, fix = validation.usage.objectives, "To do without it, name the others in `objectives=`."
        problems = [
            text for each in objectives_named(names) for text in each.teacher_problems(preprocessing.targets)
        ]
        if problems:
            raise InputError(*(f"{problem} {fix}" for problem in problems))
        targets |= load_teachers(names, preprocessing.targets, preprocessing.patch)
        return validation

    def predictions(self, inputs: Sequence[Path], settings: Settings) -> Iterator[Prediction]:
        raise InputError("A video-language model scores texts against media. Use `metaloom score`.")

    @torch.no_grad()
    def embed_media(
        self, media: Media | Sequence[Media], *, frames: int | None = None, size: int | None = None
    ) -> np.ndarray:
        """A unit vector [E] for one image or video, or [M, E] for several.

        Its dot product with a text's is their similarity.
        """
        self._saved.require("contrast", "vtc")
        found = [self.module.embed_video(each.tokens) for each in self._videos(media, frames, size)]
        return _joined(found, _are_several(media))

    @torch.no_grad()
    def embed_text(self, text: str | Sequence[str]) -> np.ndarray:
        """A unit vector [E] for one text, or [N, E] for several."""
        self._saved.require("contrast", "vtc")
        batches = self._captions(text, self._video_usage.prompt)
        return _joined(list(map(self.module.embed_text, batches)), not isinstance(text, str))

    def embed_dataset(self, data: str | os.PathLike[str], *, workers: int = 1, **settings: Any) -> Embeddings:
        """All of a dataset, in memory. `settings` are those of `metaloom embed`, such as `frames`."""
        given = from_keywords(InputSettings, settings)
        source = EmbeddingSource.of(self._saved, Path(data), given)
        embedder = Embedder(self.module, source, given.batch, Workers(workers), self._take)
        return Embeddings.joined(list(embedder.batches(range(0, len(source), given.batch))))

    @torch.no_grad()
    def score(
        self,
        media: Media | Sequence[Media],
        text: str | Sequence[str],
        *,
        frames: int | None = None,
        size: int | None = None,
    ) -> np.ndarray:
        """[M, N] for several media and texts: the matching head's raw output, or without it the cosine.

        Higher is better, and only differences mean anything.
        """
        model, rows = self.module, []
        can_match = not MATCH_HEADS.isdisjoint(model.heads)
        if not can_match:
            self._saved.require("contrast", "vtm")
        batches = cache(lambda prompt: self._captions(text, prompt))
        embedded = cache(lambda prompt: torch.cat(list(map(model.embed_text, batches(prompt)))))
        for video, prompt in self._videos(media, frames, size):
            if can_match:
                rows += [
                    torch.cat([self._match(one, each) for each in batches(prompt)])[None] for one in video
                ]
            else:
                rows.append(model.embed_video(video) @ embedded(prompt).T)
        return _joined(rows, _are_several(media), not isinstance(text, str))

    @torch.no_grad()
    def fill(
        self, media: Media, text: str, *, top: int = 5, frames: int | None = None, size: int | None = None
    ) -> list[list[tuple[str, float]]]:
        """For each `[MASK]` or `___`, the likeliest words and their probabilities.

        A text without a blank is a question, and gets one at its end.
        """
        if top < 1:
            raise InputError(f"top must be 1 or more, not {top}.")
        probabilities = self._blanks(media, text, frames, size, width=1)
        best = probabilities.topk(min(top, probabilities.shape[1]))
        return [
            list(zip(map(self._tokenizer.word, ids), values, strict=True))
            for ids, values in zip(best.indices.tolist(), best.values.tolist(), strict=True)
        ]

    @torch.no_grad()
    def answer(
        self, media: Media, question: str, *, frames: int | None = None, size: int | None = None
    ) -> str:
        """The likeliest open answer, of as many tokens as the model has learned to give."""
        width = self._preprocessing.masks.answer_tokens
        return self._tokenizer.decode(
            self._blanks(media, question, frames, size, width)[:width].argmax(1).tolist()
        )

    @torch.no_grad()
    def caption(
        self, media: Media | Sequence[Media], *, frames: int | None = None, size: int | None = None
    ) -> str | list[str]:
        """A caption for one image or video, or a list for several."""
        if problems := list(caption_problems(self._preprocessing)):
            raise InputError(*problems)
        captions = []
        for video, prompt in self._videos(media, frames, size):
            captions += CaptionWriter(self.module, self._tokenizer, self._preprocessing.max_tokens, prompt)(
                video
            )
        return captions if _are_several(media) else captions[0]

    def _match(self, video: Tensor, texts: Texts) -> Tensor:
        rows = torch.arange(len(texts.ids), device=self._device)
        return self.module.match(video[None], texts, rows * 0, rows)

    def _blanks(self, media: Media, text: str, frames: int | None, size: int | None, width: int) -> Tensor:
        """[masks, vocabulary]: the probabilities of each."""
        self._saved.require("words", "mlm")
        if _are_several(media):
            raise InputError("Give one image or video at a time.")
        answers = any("answer" in usage.objectives for usage in self._preprocessing.usages)
        [(video, prompt)] = self._videos(media, frames, size, "answer" if answers else "caption")
        tokens = self._tokenizer.encode_blanks(text, self._preprocessing.max_tokens, prompt, width)
        if tokens.is_cut:
            excess = f"The text goes on past the model's {self._preprocessing.max_tokens} tokens."
            if self._tokenizer.mask_id in self._tokenizer.encode_blanks(text, sys.maxsize).ids[:-2]:
                raise InputError(f"{excess} Shorten it.")
            logger.warning("%s The question's start is left out.", excess)
        texts = self._take(pad_texts([tokens], self._tokenizer.pad_id))
        places = (texts.ids == self._tokenizer.mask_id).nonzero()[None, :, 1]
        inputs = self.module.fusion_inputs(video, self.module.text(texts), texts.present)
        fused = self.module.fusion(inputs, Pairing(read=video.shape[1] * video.shape[2] + places))
        return self.module.heads["words"](fused[0]).softmax(-1)  # type: ignore[no-any-return]

    def _videos(
        self, media: Any, frames: int | None, size: int | None, form: str = "caption"
    ) -> Iterator[_Videos]:
        """In the order given, with neighbours of one kind in one batch."""
        if size is not None:
            check_size(size, self._preprocessing.patch)
        clips = (self._clip(each, frames, size, form) for each in (media if _are_several(media) else [media]))
        for usage, alike in itertools.groupby(clips, key=lambda clip: clip[0]):
            at_once = max(1, _FRAMES_AT_ONCE // (frames or usage.frames))
            while batch := [pixels for _, pixels in itertools.islice(alike, at_once)]:
                yield _Videos(self.module.encode_video(self._take(torch.stack(batch))), usage.prompt)

    def _clip(self, media: Media, frames: int | None, size: int | None, form: str) -> tuple[Usage, Tensor]:
        source = Path(media) if isinstance(media, str | os.PathLike) else media
        try:
            preprocessing, usage = self._preprocessing.with_settings(
                self._inputs, is_still := is_image(source), form
            )
            usage = usage.model_copy(update={"frames": 1} if is_still else {})
            count = usage.frames if frames is None else frames
            sampling = replace(preprocessing.sampling(usage), frames=count, size=size or preprocessing.size)
            return usage, torch.tensor(read_media(source, sampling).frames)
        except BadSampleError as error:
            raise InputError(str(error)) from None

    def _captions(self, text: str | Sequence[str], prompt: str) -> list[Texts]:
        texts = [text] if isinstance(text, str) else list(text)
        if not texts:
            raise InputError("Give at least one text.")
        if wrong := [place for place, each in enumerate(texts) if not isinstance(each, str)]:
            raise InputError(f"Text {wrong[0]} is {texts[wrong[0]]!r}. Give strings.")
        tokens = [self._tokenizer.encode(text, self._preprocessing.max_tokens, prompt) for text in texts]
        if cut := [f"'{text[:40]}...'" for text, own in zip(texts, tokens, strict=True) if own.is_cut]:
            logger.warning("Cut at %d tokens: %s.", self._preprocessing.max_tokens, some_of(cut))
        batches = (tokens[at : at + _TEXTS_AT_ONCE] for at in range(0, len(tokens), _TEXTS_AT_ONCE))
        return [self._take(pad_texts(batch, self._tokenizer.pad_id)) for batch in batches]

    def _take(self, data: Any) -> Any:
        return map_tensors(lambda tensor: tensor.to(self._device), data)


def _are_several(media: object) -> bool:
    if isinstance(media, Iterator):  # As from a glob.
        return True
    return isinstance(media, list | tuple) and any(
        isinstance(each, str | os.PathLike | list | tuple) or getattr(each, "ndim", 0) == 4 for each in media
    )


def _joined(batches: list[Tensor], *are_several: bool) -> np.ndarray:
    """Without the axes along which a single thing was given."""
    if not batches:
        raise InputError("Give at least one image or video.")
    values = torch.cat(batches).cpu().numpy()
    return values[tuple(slice(None) if each else 0 for each in are_several)]
