"""The shape of a video-language model: which parts it has, and their sizes. A saved model stores it."""

from pydantic import Field, NonNegativeInt, PositiveInt

from metaloom.engine.config.settings import Settings
from metaloom.models.tasks.pretrain.model.heads import HeadShape
from metaloom.models.text.encoder import TextShape
from metaloom.models.text.registry import AnyTextShape
from metaloom.models.text.tower import TextTowerShape
from metaloom.models.vision.registry import AnyVisionShape
from metaloom.models.vision.tower import VisionTowerShape


class Heads(Settings):
    words: bool = False
    match: bool = False
    late_match: PositiveInt | None = None
    """The width at which it compares tokens."""
    contrast: PositiveInt | None = None
    """The width of its embeddings."""
    contrast_bias: bool = False
    visual: dict[str, HeadShape] = Field(default_factory=dict)
    """The heads that are one objective's own, by its name."""

    def names(self) -> set[str]:
        shared = ("words", "match", "late_match", "contrast")
        return {name for name in shared if getattr(self, name)} | set(self.visual)

    def joined_with(self, other: "Heads") -> "Heads":
        return Heads(
            words=self.words or other.words,
            match=self.match or other.match,
            late_match=other.late_match or self.late_match,
            contrast=other.contrast or self.contrast,
            contrast_bias=self.contrast_bias or other.contrast_bias,
            visual=self.visual | other.visual,
        )


class Architecture(Settings):
    vision: AnyVisionShape
    text: AnyTextShape | None
    """Beside a text tower, it serves fusion alone."""
    heads: Heads
    grid: PositiveInt
    """Patches on a side of the frames that the position table was made for."""
    frames: PositiveInt
    """Rows of the time table."""
    spare_positions: NonNegativeInt = 0
    """Rows of the position table beyond that grid, as VIOLETv2 weights have."""
    fusion: bool = True
    """Whether it has the fusion layers of `text`."""
    fusion_source: str | None = None
    """The pretrained model that they start from, if a later run needs them."""
    text_tower: TextTowerShape | None = None
    source: str | None = None
    """The CLIP or SigLIP that the towers started as, with its commit."""

    def parts(self) -> set[str]:
        """The dotted names of those that a model may be without."""
        parts = {f"heads.{name}" for name in self.heads.names()}
        parts |= {"heads.contrast.bias"} if self.heads.contrast_bias else set()
        parts |= {"text", "video_tokens"} if self.text else set()
        parts |= {"fusion"} if self.fusion else set()
        if isinstance(self.vision, VisionTowerShape):
            parts |= {f"vision.temporal.{number}" for number in self.vision.temporal_blocks}
        return parts


def check_length(max_tokens: int, *encoders: TextShape | TextTowerShape | None) -> None:
    for shape in encoders:
        if shape:
            shape.check_length(max_tokens)
