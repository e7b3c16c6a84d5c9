"""The settings of a validation set, which are also those of `metaloom eval`."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from metaloom.engine.config.settings import (
    MAX_COUNT,
    AnyCase,
    CommaList,
    ConfigPath,
    Count,
    CountOrZero,
    Settings,
)
from metaloom.models.tasks.pretrain.objectives.registry import ObjectiveNames
from metaloom.models.vision.encoder import FrameSize

FrameCount = Annotated[int, Field(gt=0, le=1024)]
TokenCount = Annotated[int, Field(ge=4, le=2**16)]
_OrJustOne = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
Kind = Literal["objectives", "retrieval", "classification", "choice", "answer"]


class EvaluationSettings(Settings):
    evaluate: Annotated[tuple[Annotated[Kind, AnyCase], ...], Field(min_length=1), CommaList] | None = None
    """Any of `objectives`, `retrieval`, `classification`, `choice`, `answer`. By default what suits."""
    objectives: ObjectiveNames | None = None
    """By default those that the model was trained with on this kind of media."""
    frames: FrameCount | None = None
    """By default 1 for images, and for videos as in training."""
    size: FrameSize | None = None
    """By default the model's."""
    max_tokens: TokenCount | None = None
    """By default the model's."""
    crop: Annotated[Literal["center", "pad", "squash"], AnyCase] | None = None
    """By default training's, or `center` if that was random."""
    prompt: str | None = None
    """By default as in training."""
    captions: Annotated[Literal["all", "first"], AnyCase] = "all"
    """Which of each image's or video's captions to use."""
    limit: Count | None = None
    """Use only the first this many images or videos."""
    batch: Annotated[int, Field(ge=2, le=MAX_COUNT)] = 32
    """Samples that a rank takes at once, in whole negative groups for `vtm`. It is also `vtc`'s pool."""

    shortlist: CountOrZero | Annotated[Literal["all"], AnyCase] = 16
    """How many of `vtc`'s best candidates are re-ranked by fusion: 0 for none, or `all`."""
    rerank_by: Annotated[Literal["both", "vtm"], AnyCase] = "both"
    """Re-rank by the sum of the `vtm` and `vtc` logits, or by `vtm` alone."""
    clips: Annotated[int, Field(gt=0, le=256)] = 1
    """Average retrieval and classification scores over this many clips of each video."""
    paragraphs: bool = False
    """Join each video's captions into one query."""
    identical_text_matches: bool = False
    """Count a caption as a match for every video that has the same text."""
    classes: ConfigPath | None = None
    """A file of class names, one per line, each optionally beside the label that the data uses for it."""
    templates: Annotated[tuple[str, ...], Field(min_length=1), _OrJustOne] = ("{}",)
    """Texts for classification, in which `{}` stands for the class name. Their scores are averaged."""


class ValEntry(EvaluationSettings):
    data: ConfigPath
    """The dataset yaml."""
    cache: bool = False
    """Keep the frozen vision encoder's output on disk."""
