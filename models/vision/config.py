"""The `model.vision` section of a config, and the shapes from which an encoder is rebuilt offline."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, ValidationError, model_validator

from metaloom.engine.config.settings import AnyCase, NameOrPath, Settings
from metaloom.errors import InputError
from metaloom.models.pretrained.hub import Colour, read_config, read_pixel_statistics
from metaloom.models.vision.frames import PATCH

PerStage = tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt]
DropRate = Annotated[float, Field(ge=0, lt=1)]


class SwinShape(Settings):
    kind: Literal["swin"] = "swin"
    width: PositiveInt
    """The first stage's width. It doubles with each of the three that follow."""
    depths: PerStage
    heads: PerStage
    drop_path: DropRate = 0.2

    @model_validator(mode="after")
    def _heads_divide_widths(self) -> Self:
        for stage, heads in enumerate(self.heads):
            if (width := self.width * 2**stage) % heads:
                raise ValueError(
                    f"stage {stage + 1} is {width} wide, which {heads} heads do not divide. "
                    "Change width or heads."
                )
        return self


class PretrainedShape(Settings):
    """A transformers image model, and how frames are prepared for it."""

    kind: Literal["transformers"] = "transformers"
    config: dict[str, Any]
    mean: Colour
    std: Colour
    subdivide: PositiveInt
    """How many of the model's own patches span a side of one 32 px patch."""

    @classmethod
    def read(cls, name_or_dir: str, subdivide: int | None = None) -> Self:
        config = read_vision_config(name_or_dir)
        stride = token_stride(config)
        if stride is None or is_video_model(config):
            raise InputError(
                f"{name_or_dir} is a '{config['model_type']}' model, which does not turn an image into a "
                "grid of patch features. Choose one such as facebook/dinov2-small."
            )
        mean, std = read_pixel_statistics(name_or_dir)
        return cls(config=config, mean=mean, std=std, subdivide=subdivide or max(1, round(PATCH / stride)))


VisionShape = SwinShape | PretrainedShape

SWIN_SIZES: dict[str, tuple[int, PerStage, PerStage]] = {
    "tiny": (96, (2, 2, 6, 2), (3, 6, 12, 24)),
    "small": (96, (2, 2, 18, 2), (3, 6, 12, 24)),
    "base": (128, (2, 2, 18, 2), (4, 8, 16, 32)),
    "large": (192, (2, 2, 18, 2), (6, 12, 24, 48)),
}


class VisionConfig(Settings):
    """A Video Swin, or, with `pretrained`, a transformers image model run on each frame."""

    swin: Annotated[Literal["tiny", "small", "base", "large"], AnyCase] = "base"
    width: PositiveInt | None = None
    """Replaces the size's own first-stage width."""
    depths: PerStage | None = None
    heads: PerStage | None = None
    drop_path: DropRate = 0.2
    """How often a sample skips a branch of the last block. The rate rises from 0 in the first."""
    weights: NameOrPath | None = None
    """The Swin's starting weights: a Kinetics Video Swin file, or an image Swin to inflate."""
    pretrained: NameOrPath | None = None
    """A transformers image model to use in place of the Swin."""
    subdivide: PositiveInt | None = None
    """How many of that model's patches span a side of one 32 px patch. By default, its native scale."""
    freeze: bool = False

    def shape(self) -> VisionShape:
        """The architecture. Reads a few small files and builds nothing."""
        if self.pretrained is None:
            return self._swin_shape()
        # Compared by value, because a resolved config spells out every default.
        swin_keys = ("swin", "width", "depths", "heads", "drop_path", "weights")
        if changed := [key for key in swin_keys if getattr(self, key) != getattr(VisionConfig(), key)]:
            raise InputError(
                f"model.vision: pretrained replaces the Video Swin, so {', '.join(changed)} would have no "
                "effect. Remove one or the other."
            )
        return PretrainedShape.read(self.pretrained, self.subdivide)

    def _swin_shape(self) -> SwinShape:
        if self.subdivide is not None:
            raise InputError("model.vision.subdivide applies only with model.vision.pretrained. Remove it.")
        if self.weights is not None and not is_weights_file(self.weights):
            kind = read_config(self.weights)["model_type"]
            if kind != "swin":
                raise InputError(
                    f"model.vision.weights: {self.weights} is a '{kind}' model, not an image Swin. "
                    "To use it as the encoder, name it in model.vision.pretrained."
                )
        width, depths, heads = SWIN_SIZES[self.swin]
        try:
            return SwinShape(
                width=self.width or width,
                depths=self.depths or depths,
                heads=self.heads or heads,
                drop_path=self.drop_path,
            )
        except ValidationError as error:
            raise InputError(f"model.vision: {error.errors()[0]['ctx']['error']}") from error


def is_weights_file(name_or_path: str) -> bool:
    """Whether a setting names one file of weights, and not a transformers model."""
    path = Path(name_or_path)
    if path.suffix in (".pt", ".pth", ".bin", ".ckpt", ".safetensors") and not path.exists():
        raise InputError(f"{path}: there is no such weights file. Check the path.")
    return path.is_file()


def read_vision_config(name_or_dir: str) -> dict[str, Any]:
    """A vision model's config; for a model with several towers, such as CLIP, the vision tower's."""
    config = read_config(name_or_dir)
    if isinstance(config.get("vision_config"), dict):
        # A tower's config may leave out what equals the defaults, its own type included.
        from transformers import CONFIG_MAPPING

        if config["model_type"] in CONFIG_MAPPING:
            full = CONFIG_MAPPING[config["model_type"]].from_dict(config).vision_config
            config = json.loads(full.to_json_string(use_diff=False))
    # Class names can outweigh everything else, and the encoder has no classifier.
    config = {key: value for key, value in config.items() if key not in ("id2label", "label2id")}
    if config["model_type"] == "vit_mae":
        raise InputError(
            f"{name_or_dir} drops and shuffles patches as it runs. Use its weights saved as a plain ViT."
        )
    return config


def token_stride(config: dict[str, Any]) -> int | None:
    """How many pixels apart a transformers model's output tokens are, if its config says."""
    patch = config.get("patch_size")
    if config["model_type"] == "resnet":
        patch = 8 if config.get("downsample_in_first_stage") else 4
    if not isinstance(patch, int):
        return None
    # Each stage of a hierarchical model after the first halves the grid.
    return patch << (len(config.get("depths") or [1]) - 1)


def is_video_model(config: dict[str, Any]) -> bool:
    return "num_frames" in config or "frames_per_clip" in config
