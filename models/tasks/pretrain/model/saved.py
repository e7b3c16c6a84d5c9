"""model.json and its companions: all that a saved model needs, beside its weights, to be used offline."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, PositiveInt

from metaloom.datasets.files.text import read_text
from metaloom.datasets.media.clips import ClipSampling
from metaloom.datasets.media.images import Resample
from metaloom.datasets.storage.dataset import MediaDataset
from metaloom.datasets.video_text.feature_cache import FeatureCache
from metaloom.datasets.video_text.source import PATCH, VideoTextSource
from metaloom.datasets.video_text.tokenizer import Tokenizer
from metaloom.datasets.video_text.tower_tokenizer import TOWER_FILE, TowerTokenizer
from metaloom.engine.checkpoint.exports import reading_description, write_description
from metaloom.engine.config.settings import Settings
from metaloom.errors import InputError
from metaloom.models.tasks.pretrain.evaluation.config import InputSettings
from metaloom.models.tasks.pretrain.model.architecture import Architecture, check_length
from metaloom.models.tasks.pretrain.objectives.base import ContrastiveConfig, MaskConfig, MatchingConfig
from metaloom.models.tasks.pretrain.objectives.forward import ForwardPass
from metaloom.models.tasks.pretrain.objectives.registry import needs_of, objectives_named, text_form
from metaloom.models.tasks.pretrain.objectives.targets.base import TargetsConfig, VisualTarget

_TOKENIZER, _CODEBOOK = "tokenizer.json", "codebook.safetensors"

Crop = Literal["random", "center", "pad", "squash"]


class Usage(Settings):
    """How one dataset is shown to the model."""

    frames: PositiveInt
    objectives: tuple[str, ...]
    crop: Crop = "random"
    prompt: str = ""
    key_frames: bool = Field(default=False, exclude=True)
    """Not stored, so that evaluation takes exact frames unless it is told otherwise."""

    @property
    def fixed_crop(self) -> Crop:
        return "center" if self.crop == "random" else self.crop


class PreprocessingConfig(Settings):
    """How a model's inputs are made and its objectives posed."""

    size: PositiveInt
    max_tokens: PositiveInt
    usages: tuple[Usage, ...]
    patch: PositiveInt = PATCH
    resample: Resample = "bilinear"
    masks: MaskConfig = MaskConfig()
    contrastive: ContrastiveConfig = ContrastiveConfig()
    matching: MatchingConfig = MatchingConfig()
    targets: TargetsConfig = TargetsConfig()
    loss_weights: dict[str, float] = Field(default_factory=dict)

    def usage_for(self, is_image: bool, form: str = "caption") -> Usage:
        """What training did with data of this kind, or else with the nearest kind."""
        alike = [usage for usage in self.usages if text_form(usage.objectives) == form]
        nearest = [usage for usage in alike if (usage.frames == 1) == is_image] or alike
        frames = 1 if is_image else max(usage.frames for usage in nearest or self.usages)
        objectives = [name for usage in nearest for name in usage.objectives]
        return Usage(
            frames=frames,
            objectives=tuple(dict.fromkeys(objectives)) if form == "caption" else (form,),
            crop=(nearest or self.usages)[0].fixed_crop,
            prompt=nearest[0].prompt if nearest else "",
        )

    def with_settings(
        self, settings: InputSettings, is_image: bool, form: str = "caption"
    ) -> tuple[Self, Usage]:
        """What a user's settings leave open is as in training."""

        def given(*keys: str) -> dict[str, Any]:
            return settings.model_dump(include=set(keys), exclude_none=True)

        usage = self.usage_for(is_image, form).model_copy(
            update=given("frames", "crop", "prompt", "key_frames")
        )
        return self.model_copy(update=given("size", "max_tokens")), usage

    def sampling(self, usage: Usage) -> ClipSampling:
        return ClipSampling(usage.frames, self.size, usage.crop, self.resample, key_frames=usage.key_frames)

    def source(
        self, dataset: MediaDataset, tokenizer: Tokenizer, usage: Usage, features: FeatureCache | None
    ) -> VideoTextSource:
        """Words and patches are masked only where an objective predicts them."""
        needs = needs_of(usage.objectives)
        return VideoTextSource(
            dataset,
            tokenizer,
            self.sampling(usage),
            self.max_tokens,
            usage.prompt,
            word_rate=self.masks.word_rate if any(each.masked_words for each in needs) else 0,
            patch_rate=self.masks.patch_rate if any(each.masked_patches for each in needs) else 0,
            mask_kinds=self.masks.kinds,
            group=self.matching.negative_group,
            form=text_form(usage.objectives),
            features=features,
            patch=self.patch,
            masks_end=self.masks.end_token,
            answer_tokens=self.masks.answer_tokens,
        )

    def forward_pass(
        self, source: VideoTextSource, usage: Usage, teachers: Mapping[str, VisualTarget]
    ) -> ForwardPass:
        has_masks = source.form == "caption" and (source.word_rate > 0 or source.patch_rate > 0)
        attended = has_masks and "attended" in source.mask_kinds
        objectives = objectives_named(usage.objectives)
        return ForwardPass(
            objectives,
            teachers,
            self.matching,
            source.tokenizer.mask_id,
            attended,
            towers=isinstance(source.tokenizer, TowerTokenizer),
            contrastive=self.contrastive,
            patch=self.patch,
        )


@dataclass(frozen=True)
class SavedConfig:
    architecture: Architecture
    preprocessing: PreprocessingConfig
    tokenizer: Tokenizer
    codebook: bytes | None = None
    """To write. It is held here, because its file may be gone by the time of a save."""

    def require(self, head: str, objective: str) -> None:
        if head not in self.architecture.heads.names():
            raise InputError(
                f"This model was not trained with `{objective}`. Fine-tune it with that objective first."
            )

    def check_length(self, max_tokens: int | None) -> None:
        most = max_tokens or self.preprocessing.max_tokens
        check_length(most, self.architecture.text, self.architecture.text_tower)

    def write(self, folder: Path) -> None:
        preprocessing = self.preprocessing.model_dump(mode="json")
        if self.codebook:
            (folder / _CODEBOOK).write_bytes(self.codebook)
            preprocessing["targets"]["vq"]["codebook"] = _CODEBOOK
        self.tokenizer.save(folder / _TOKENIZER)
        architecture = self.architecture.model_dump(mode="json")
        write_description(folder, "pretrain", {"architecture": architecture, "procedure": preprocessing})

    @classmethod
    def read(cls, folder: Path) -> "SavedConfig":
        with reading_description(folder, "pretrain") as values:
            vq = values["procedure"]["targets"]["vq"]
            vq["codebook"] = folder / _CODEBOOK if vq["codebook"] == _CODEBOOK else None
            architecture, preprocessing = (
                Architecture(**values["architecture"]),
                PreprocessingConfig(**values["procedure"]),
            )
        return cls(architecture, preprocessing, _read_tokenizer(folder, architecture))


def _read_tokenizer(folder: Path, architecture: Architecture) -> Tokenizer:
    path, tower = folder / _TOKENIZER, architecture.text_tower
    if tower is None:
        return Tokenizer(read_text(path), str(path))
    words = Tokenizer(read_text(path), str(path)) if architecture.text else None
    return TowerTokenizer(read_text(folder / TOWER_FILE), tower.padding, words)
