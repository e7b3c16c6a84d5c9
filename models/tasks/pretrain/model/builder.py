"""From the `model` section of a config to a model with its starting weights."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError
from torch import nn

from metaloom.datasets.video_text.tokenizer import Tokenizer
from metaloom.engine.checkpoint.exports import find_start, read_weights
from metaloom.engine.config.reading import Problems
from metaloom.engine.config.settings import Settings
from metaloom.engine.optim.freezing import freeze
from metaloom.errors import InputError
from metaloom.models.pretrained.hub import load_pretrained_tensors
from metaloom.models.pretrained.weights import take_weights
from metaloom.models.tasks.pretrain.config import PretrainConfig
from metaloom.models.tasks.pretrain.model.model import Architecture, Heads, VideoLanguageModel, resampled
from metaloom.models.tasks.pretrain.model.saved import SavedConfig
from metaloom.models.tasks.pretrain.objectives.targets.base import HeadShape
from metaloom.models.text import bert_weights
from metaloom.models.text.bert import TextShape
from metaloom.models.vision.build import load_start_weights
from metaloom.models.vision.config import VisionShape
from metaloom.models.vision.frames import PATCH

Shape = TypeVar("Shape", bound=Settings)


class ModelBuilder:
    def __init__(self, run: PretrainConfig, problems: Problems) -> None:
        """Reads small files only, and notes all that is wrong with them."""
        self._config = config = run.model
        self._init: SavedConfig | None = None
        with problems.at("model", "init") as attempt:
            if config.init:
                self._init_folder = find_start(config.init, run)
                self._init = SavedConfig.read(self._init_folder)
        self.size = config.size or (self._init.preprocessing.size if self._init else 224)
        self.max_tokens = config.max_tokens or (self._init.preprocessing.max_tokens if self._init else 32)
        self.inherited_heads = self._init.architecture.heads if self._init else Heads()
        self.embedding_width = config.embedding_width or self.inherited_heads.contrast or 256
        self.is_complete = not attempt.failed
        if attempt.failed:
            return
        with problems.at("model", "vision") as vision:
            self.vision = self._vision_shape()
        with problems.at("model", "text") as text:
            self.tokenizer, self.text = self._text_side()
        self.is_complete = not (vision.failed or text.failed)

    def _vision_shape(self) -> VisionShape:
        vision = self._config.vision
        changes = vision.model_dump(exclude_defaults=True, exclude={"freeze"})
        if not self._init or changes.keys() & {"swin", "pretrained"}:
            return vision.shape()
        return _changed(self._init.architecture.vision, changes)

    def _text_side(self) -> tuple[Tokenizer, TextShape]:
        text = self._config.text
        if not self._init or text.pretrained:
            tokenizer = text.load_tokenizer()
            shape = text.shape(tokenizer)
        else:
            tokenizer = text.load_tokenizer() if text.tokenizer else self._init.tokenizer
            shape = _changed(
                self._init.architecture.text, text.model_dump(exclude_defaults=True, exclude={"tokenizer"})
            )
            if tokenizer.fingerprint != self._init.tokenizer.fingerprint:
                raise InputError("`tokenizer` is not the one that `model.init` was trained with. Remove it.")
        shape.check_length(self.max_tokens)
        if text.dropout is not None:
            shape = shape.model_copy(update={"dropout": text.dropout, "attention_dropout": text.dropout})
        return tokenizer, shape

    @property
    def has_starting_weights(self) -> bool:
        config = self._config
        return any((config.init, config.text.pretrained, config.vision.pretrained, config.vision.weights))

    def identity(self) -> dict[str, Any]:
        return {
            "vision": self.vision.model_dump(mode="json", exclude={"drop_path"})
            | {"freeze": self._config.vision.freeze},
            "text": self.text.model_dump(exclude={"dropout", "attention_dropout"})
            | {"tokenizer": self.tokenizer.fingerprint},
            "embedding_width": self.embedding_width,
        }

    def build(
        self, head_names: set[str], visual: Mapping[str, HeadShape], frames: int, checkpoint: Path | None
    ) -> VideoLanguageModel:
        """A resumed run keeps its tables' sizes, and the heads of datasets that it has dropped."""
        wanted = Heads(
            words="words" in head_names,
            match="match" in head_names,
            contrast=self.embedding_width if "contrast" in head_names else None,
            visual=dict(visual),
        )
        architecture = Architecture(
            vision=self.vision, text=self.text, heads=wanted, grid=self.size // PATCH, frames=frames
        )
        if earlier := SavedConfig.read(checkpoint) if checkpoint else self._init:
            heads = earlier.architecture.heads.joined_with(wanted)
            frames = max(0 if checkpoint else frames, earlier.architecture.frames)
            architecture = earlier.architecture.model_copy(
                update={"vision": self.vision, "text": self.text, "heads": heads, "frames": frames}
            )
            if checkpoint:
                _check_same_heads(earlier.architecture.heads, heads, checkpoint)
        model = VideoLanguageModel(architecture)
        if checkpoint is None:
            self._load_starting_weights(model)
        if self._config.vision.freeze:
            freeze(model.vision)
        return model

    def _load_starting_weights(self, model: VideoLanguageModel) -> None:
        config = self._config
        load_start_weights(model.vision, config.vision, config.allow_mismatch)
        if config.text.pretrained:
            tensors = load_pretrained_tensors(config.text.pretrained, "AutoModelForMaskedLM")
            take_weights(
                nn.ModuleDict({"text": model.text, "fusion": model.fusion, "heads": model.heads}),
                bert_weights.from_masked_lm(tensors, self.text),
                source=config.text.pretrained,
                new=("heads.",),
                unused=("heads.words.",),
                allow_mismatch=config.allow_mismatch,
            )
        if self._init:
            tensors = read_weights(self._init_folder)
            # Each frame needs a row of its own to learn order with, which a model of images lacks.
            tensors["video_tokens.times"] = resampled(
                tensors["video_tokens.times"], model.architecture.frames
            )
            added = model.architecture.heads.names() - self.inherited_heads.names()
            take_weights(
                model,
                tensors,
                source=str(self._init_folder),
                new=[f"heads.{name}." for name in added],
                allow_mismatch=config.allow_mismatch,
            )


def _changed(shape: Shape, changes: dict[str, Any]) -> Shape:
    """The starting model's shape, with the settings that the config gives laid over it."""
    try:
        return shape.model_validate(shape.model_dump() | changes)
    except ValidationError:
        raise InputError(
            f"{', '.join(changes)} cannot be set so for the model in `model.init`. Remove it."
        ) from None


def _check_same_heads(stored: Heads, wanted: Heads, checkpoint: Path) -> None:
    for name, shape in stored.visual.items():
        if shape != wanted.visual[name]:
            raise InputError(
                f"targets: `{name}` predicted {shape.outputs} values in {checkpoint}, and now has "
                f"{wanted.visual[name].outputs}. Undo the change, or set another `output` to start a new run."
            )
