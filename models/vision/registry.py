"""Where a config, or a saved model, finds its kind of vision encoder."""

from typing import Annotated, Any

from pydantic import BeforeValidator, SerializeAsAny

from metaloom.models.vision.encoder import VisionConfig, VisionShape
from metaloom.models.vision.image_model import ImageModelShape
from metaloom.models.vision.swin import SwinShape
from metaloom.models.vision.tower import VisionTowerShape
from metaloom.models.vision.video_model import VideoModelShape

VISION_ENCODERS: dict[str, type[VisionShape]] = {
    "swin": SwinShape,
    "transformers": ImageModelShape,
    "video": VideoModelShape,
    "tower": VisionTowerShape,
}
"""By `kind`. Where two would take a config, the later one does."""


def vision_shape(config: VisionConfig) -> VisionShape:
    return next(filter(None, (kind.from_config(config) for kind in reversed(VISION_ENCODERS.values()))))


def _by_kind(value: Any) -> Any:
    return VISION_ENCODERS[value["kind"]](**value) if isinstance(value, dict) else value


AnyVisionShape = Annotated[SerializeAsAny[VisionShape], BeforeValidator(_by_kind)]
