"""A trained model, ready to embed, score and fill in blanks."""

import logging
import os
import sys
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from metaloom.datasets.media.clips import ClipSampling, MediaSource, is_image, read_media
from metaloom.datasets.storage.dataset import MediaDataset
from metaloom.datasets.video_text.batch import Texts, pad_texts
from metaloom.datasets.video_text.tokenizer import Tokens
from metaloom.engine.config.settings import Settings
from metaloom.engine.task import Prediction, Trained
from metaloom.errors import BadSampleError, InputError
from metaloom.models.tasks.pretrain.evaluation.config import EvaluationSettings
from metaloom.models.tasks.pretrain.evaluation.validation_set import ValidationSet
from metaloom.models.tasks.pretrain.model.architecture import check_length
from metaloom.models.tasks.pretrain.model.fusion import Pairing
from metaloom.models.tasks.pretrain.model.loading import load_weights, read_model_config
from metaloom.models.tasks.pretrain.model.model import VideoLanguageModel
from metaloom.models.tasks.pretrain.objectives.registry import load_teachers, objectives_named
from metaloom.models.tasks.pretrain.objectives.targets.base import VisualTarget
from metaloom.models.vision.encoder import check_size

Media = MediaSource | str | os.PathLike[str]
"""An image or video file, a folder of frames, a PIL image, or uint8 RGB frames [T, H, W, 3] or [H, W, 3]."""

_TEXTS_AT_ONCE = 64


class TrainedModel(Trained):
    """Preprocesses as training did. `frames` and `size` override that, and are seldom needed."""

    eval_settings = EvaluationSettings

    def __init__(self, folder: Path) -> None:
        self._folder, saved = read_model_config(folder)
        self._saved = saved
        self._architecture, self._preprocessing = saved.architecture, saved.preprocessing
        self._tokenizer = saved.tokenizer

    @cached_property
    def module(self) -> VideoLanguageModel:  # type: ignore[override]
        """Loaded at first use, so that `eval` has checked its datasets by then."""
        return load_weights(self._folder, self._saved)

    def validation(self, data: Path, settings: EvaluationSettings) -> ValidationSet:
        architecture, preprocessing = self._architecture, self._preprocessing
        check_length(
            settings.max_tokens or preprocessing.max_tokens, architecture.text, architecture.text_tower
        )
        dataset, heads = MediaDataset(data, settings.captions), architecture.heads.names()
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
    def embed_media(self, media: Media, *, frames: int | None = None, size: int | None = None) -> np.ndarray:
        """A unit vector [E] for one image or video. Its dot product with a text's is their similarity."""
        self._require("contrast", "vtc")
        return self.module.embed_video(self._video(media, frames, size)[0])[0].numpy()

    @torch.no_grad()
    def embed_text(self, text: str | Sequence[str]) -> np.ndarray:
        """A unit vector [E] for one text, or [N, E] for several."""
        self._require("contrast", "vtc")
        batches = self._captions(text, self._preprocessing.usage_for(is_image=False).prompt)
        embeddings = [self.module.embed_text(batch) for batch in batches]
        return _one_or_many(embeddings, text)

    @torch.no_grad()
    def score(
        self, media: Media, text: str | Sequence[str], *, frames: int | None = None, size: int | None = None
    ) -> np.ndarray:
        """For each text, the matching head's raw output; without that head, the embeddings' cosine.

        Higher is better, and only differences mean anything.
        """
        model = self.module
        self._require("contrast" if "contrast" in model.heads else "match", "vtm")
        video, prompt = self._video(media, frames, size)
        scores = []
        for texts in self._captions(text, prompt):
            if "match" in model.heads:
                rows = torch.arange(len(texts.ids))
                scores.append(model.match(video, texts, rows * 0, rows))
            else:
                scores.append(model.embed_text(texts) @ model.embed_video(video)[0])
        return _one_or_many(scores, text)

    @torch.no_grad()
    def fill(
        self, media: Media, text: str, *, top: int = 5, frames: int | None = None, size: int | None = None
    ) -> list[list[tuple[str, float]]]:
        """For each `[MASK]` or `___`, the likeliest words and their probabilities.

        A text without a blank is a question, and gets one at its end.
        """
        self._require("words", "mlm")
        if top < 1:
            raise InputError(f"top must be 1 or more, not {top}.")
        answers = any("answer" in usage.objectives for usage in self._preprocessing.usages)
        video, prompt = self._video(media, frames, size, "answer" if answers else "caption")
        tokens = self._tokenizer.encode_blanks(text, self._preprocessing.max_tokens, prompt)
        if tokens.is_cut:
            excess = f"The text goes on past the model's {self._preprocessing.max_tokens} tokens."
            if self._tokenizer.mask_id in self._tokenizer.encode_blanks(text, sys.maxsize).ids[:-2]:
                raise InputError(f"{excess} Shorten it.")
            logging.getLogger("metaloom").warning("%s The question's start is left out.", excess)
        texts = self._batch([tokens])
        places = (texts.ids == self._tokenizer.mask_id).nonzero()[None, :, 1]
        inputs = self.module.fusion_inputs(video, self.module.text(texts), texts.present)
        fused = self.module.fusion(inputs, Pairing(read=video.shape[1] * video.shape[2] + places))
        probabilities = self.module.heads["words"](fused[0]).softmax(-1)
        best = probabilities.topk(min(top, probabilities.shape[1]))
        return [
            list(zip(map(self._tokenizer.word, ids), values, strict=True))
            for ids, values in zip(best.indices.tolist(), best.values.tolist(), strict=True)
        ]

    def _video(
        self, media: Media, frames: int | None, size: int | None, form: str = "caption"
    ) -> tuple[Tensor, str]:
        """Video tokens [1, T, 1 + h*w, D], and the prompt that goes with this kind of media."""
        if size is not None:
            check_size(size, self._preprocessing.patch)
        source = Path(media) if isinstance(media, str | os.PathLike) else media
        try:
            usage = self._preprocessing.usage_for(is_image(source), form)
            sampling = ClipSampling(
                usage.frames if frames is None else frames,
                size or self._preprocessing.size,
                usage.crop,
                self._preprocessing.resample,
            )
            clip = read_media(source, sampling)
        except BadSampleError as error:
            raise InputError(str(error)) from None
        return self.module.encode_video(torch.tensor(clip.frames)[None]), usage.prompt

    def _captions(self, text: str | Sequence[str], prompt: str) -> list[Texts]:
        texts = [text] if isinstance(text, str) else list(text)
        if not texts:
            raise InputError("Give at least one text.")
        tokens = [self._tokenizer.encode(text, self._preprocessing.max_tokens, prompt) for text in texts]
        return [self._batch(tokens[at : at + _TEXTS_AT_ONCE]) for at in range(0, len(tokens), _TEXTS_AT_ONCE)]

    def _batch(self, tokens: list[Tokens]) -> Texts:
        return pad_texts(tokens, self._tokenizer.pad_id)

    def _require(self, head: str, objective: str) -> None:
        if head not in self.module.heads:
            raise InputError(
                f"This model was not trained with `{objective}`. Fine-tune it with that objective first."
            )


def _one_or_many(batches: list[Tensor], text: str | Sequence[str]) -> np.ndarray:
    values = torch.cat(batches).numpy()
    return values[0] if isinstance(text, str) else values
