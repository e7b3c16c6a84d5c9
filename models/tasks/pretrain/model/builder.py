"""From the `model` section of a config to a model with its starting weights."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError
from torch import nn

from metaloom.datasets.video_text.tokenizer import Tokenizer
from metaloom.engine.checkpoint.exports import find_model, read_weights
from metaloom.engine.checkpoint.train_state import flattened
from metaloom.engine.config.reading import Problems
from metaloom.engine.config.settings import Settings
from metaloom.engine.optim.freezing import freeze
from metaloom.errors import InputError
from metaloom.models.nn.resizing import resampled
from metaloom.models.pretrained.weights import take_weights
from metaloom.models.tasks.originals import Originals
from metaloom.models.tasks.pretrain.config import ModelConfig, PretrainConfig
from metaloom.models.tasks.pretrain.model.model import Architecture, Heads, VideoLanguageModel
from metaloom.models.tasks.pretrain.model.saved import SavedConfig
from metaloom.models.tasks.pretrain.objectives.base import Objective
from metaloom.models.tasks.pretrain.objectives.targets.base import VisualTarget
from metaloom.models.text.bert_weights import under
from metaloom.models.text.encoder import TextShape
from metaloom.models.text.registry import text_shape
from metaloom.models.vision.encoder import VisionConfig, VisionShape, check_size
from metaloom.models.vision.registry import vision_shape

Shape = TypeVar("Shape", bound=Settings)


class ModelBuilder:
    def __init__(self, run: PretrainConfig, problems: Problems) -> None:
        """Reads small files only, and notes all that is wrong with them."""
        self._config = config = run.model
        self._problems = problems
        self._originals = Originals(run.output, problems)
        self._init: SavedConfig | None = None
        with problems.at("model", "init") as attempt:
            if config.init:
                self._init = self._originals.read_init(config.init, SavedConfig.read)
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
        if not vision.failed:
            with problems.at("model", "size"):
                check_size(self.size, self.vision.patch)

    def _vision_shape(self) -> VisionShape:
        vision = self._config.vision
        if self._init and not vision.pretrained and vision.swin == VisionConfig().swin:
            changes = vision.model_dump(exclude_unset=True, exclude_none=True, exclude={"freeze"})
            return self._laid_over(self._init.architecture.vision, changes, "vision")
        shape = self._originals.read(lambda: vision_shape(vision), _stored_vision, "model", "vision")
        stored = self._originals.stored(_stored_vision)
        # Each version of transformers spells out other defaults in a tower's config.
        return stored if stored and _agree(stored, shape) else shape

    def _text_side(self) -> tuple[Tokenizer, TextShape]:
        text, read = self._config.text, self._originals.read
        if self._init and not (text.tokenizer or text.pretrained):
            tokenizer = self._init.tokenizer
        else:
            tokenizer = read(
                text.load_tokenizer, lambda folder: SavedConfig.read(folder).tokenizer, "model", "text"
            )
        changes = text.model_dump(exclude_unset=True, exclude_none=True, exclude={"tokenizer", "pretrained"})
        if self._init and not text.pretrained:
            shape = self._laid_over(self._init.architecture.text, changes, "text")
            if tokenizer.fingerprint != self._init.tokenizer.fingerprint:
                raise InputError("`tokenizer` is not the one that `model.init` was trained with. Remove it.")
        else:
            shape = read(
                lambda: text_shape(text, tokenizer),
                lambda folder: _changed(SavedConfig.read(folder).architecture.text, changes),
                "model",
                "text",
            )
        shape.check_length(self.max_tokens)
        if text.dropout is not None:
            shape = shape.model_copy(update={"dropout": text.dropout, "attention_dropout": text.dropout})
        return tokenizer, shape

    def _laid_over(self, shape: Shape, changes: dict[str, Any], section: str) -> Shape:
        """`model.init`'s shape with the config's settings. A default that misfits its weights gives way."""
        defaults = getattr(ModelConfig(), section).model_dump()
        for key in [key for key, value in changes.items() if value == defaults[key]]:
            fits = hasattr(shape, key) and (key == "drop_path" or self._config.allow_mismatch)
            if not fits and getattr(shape, key, None) != changes.pop(key):
                self._problems.unused({key: "`model.init` decides it"}, "model", section)
        return _changed(shape, changes)

    @property
    def has_starting_weights(self) -> bool:
        config = self._config
        return any((config.init, config.text.pretrained, config.vision.pretrained, config.vision.weights))

    def identity(self) -> dict[str, Any]:
        return {
            "vision": self.vision.model_dump(mode="json", exclude={"drop_path"})
            | {"freeze": self._config.vision.freeze},
            "text": self.text.model_dump(exclude={"kind", "dropout", "attention_dropout"})
            | {"tokenizer": self.tokenizer.fingerprint},
            "embedding_width": self.embedding_width,
        }

    def build(
        self,
        objectives: Sequence[Objective],
        teachers: Mapping[str, VisualTarget],
        frames: int,
        checkpoint: Path | None,
    ) -> VideoLanguageModel:
        """With the parts that `objectives` need, and those that the checkpoint or `init` has."""
        earlier = SavedConfig.read(checkpoint) if checkpoint else self._init
        architecture = self._architecture(objectives, teachers, frames)
        if earlier:
            architecture = _grown(earlier.architecture, architecture, checkpoint)
        self.new_parts = _new_parts(earlier.architecture, architecture) if earlier else []
        model = VideoLanguageModel(architecture)
        if self._config.vision.freeze:
            freeze(model.vision)
        return model

    def load_weights(self, model: VideoLanguageModel, is_resumed: bool) -> None:
        """Into the model last built. A resumed one gets only those that its checkpoint lacks."""
        if "fusion" in self.new_parts and (source := model.architecture.fusion_source):
            take_weights(model.fusion, under(self.text.starting_tensors(source), "fusion."), source=source)
        if not is_resumed:
            self._load_starting_weights(model)

    def _architecture(
        self, objectives: Sequence[Objective], teachers: Mapping[str, VisualTarget], frames: int
    ) -> Architecture:
        shared = {objective.shared_head for objective in objectives}
        own = {each.name: each.head_shape(teachers.get(each.name)) for each in objectives}
        heads = Heads(
            words="words" in shared,
            match="match" in shared,
            contrast=self.embedding_width if "contrast" in shared else None,
            visual={name: shape for name, shape in own.items() if shape},
        )
        return Architecture(
            vision=self.vision,
            text=self.text,
            heads=heads,
            grid=self.size // self.vision.patch,
            frames=frames,
            fusion=any(objective.needs.fusion for objective in objectives),
            fusion_source=self._config.text.pretrained,
        )

    def _load_starting_weights(self, model: VideoLanguageModel) -> None:
        config = self._config
        model.vision.load_start_weights(config.vision, config.allow_mismatch)
        if config.text.pretrained:
            tensors = self.text.starting_tensors(config.text.pretrained)
            # Only BERT's kind of model has layers to give to fusion.
            optional = () if under(tensors, "fusion.") and model.architecture.fusion else ("fusion.",)
            take_weights(
                nn.ModuleDict({"text": model.text, "fusion": model.fusion, "heads": model.heads}),
                tensors,
                source=config.text.pretrained,
                new=("heads.", *optional),
                unused=("heads.words.", *optional),
                allow_mismatch=config.allow_mismatch,
            )
        if config.init:
            folder = find_model(config.init)
            tensors = read_weights(folder)
            # Each frame needs a row of its own to learn order with, which a model of images lacks.
            times = resampled(tensors["video_tokens.times"], model.architecture.frames)
            take_weights(
                model,
                tensors | {"video_tokens.times": times},
                source=str(folder),
                new=[f"{part}." for part in self.new_parts],
                allow_mismatch=config.allow_mismatch,
            )


def _grown(earlier: Architecture, wanted: Architecture, checkpoint: Path | None) -> Architecture:
    """A resumed run keeps its tables' sizes, and the heads of datasets that it has dropped."""
    heads = earlier.heads.joined_with(wanted.heads)
    if checkpoint:
        _check_same_heads(earlier.heads, heads, checkpoint)
    return earlier.model_copy(
        update={
            "vision": wanted.vision,
            "text": wanted.text,
            "heads": heads,
            "frames": earlier.frames if checkpoint else max(earlier.frames, wanted.frames),
            "fusion": earlier.fusion or wanted.fusion,
            "fusion_source": wanted.fusion_source or earlier.fusion_source,
        }
    )


def _new_parts(earlier: Architecture, now: Architecture) -> list[str]:
    heads = [f"heads.{name}" for name in sorted(now.heads.names() - earlier.heads.names())]
    return heads + ["fusion"] * (now.fusion and not earlier.fusion)


def _stored_vision(folder: Path) -> VisionShape:
    return SavedConfig.read(folder).architecture.vision


def _agree(stored: Settings, shape: Settings) -> bool:
    first, second = (dict(flattened(each.model_dump(mode="json"))) for each in (stored, shape))
    return all(
        first[key] == second[key] for key in first.keys() & second.keys() - {"config.transformers_version"}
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
