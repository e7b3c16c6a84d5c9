"""The objectives' names and settings, and what each needs of the model and the data."""

from collections.abc import Collection
from typing import Annotated, Self

from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt, WithJsonSchema, model_validator

from metaloom.datasets.video_text.source import MaskKind, TextForm
from metaloom.engine.config.settings import AnyCase, CommaList, Settings
from metaloom.errors import did_you_mean
from metaloom.models.tasks.pretrain.objectives.targets.registry import TARGETS

HEAD_OF = {
    "mlm": "words",
    "causal_mlm": "words",
    "vtm": "match",
    "vtc": "contrast",
    "choice": "match",
    "answer": "words",
}
"""A visual objective's head has the objective's own name."""


def _known(name: str) -> str:
    names = [*HEAD_OF, *TARGETS]
    if name not in names:
        hint = did_you_mean(name, names) or f" Choose from {', '.join(names)}."
        raise ValueError(f"'{name}' is not an objective.{hint}".rstrip("."))
    return name


def _compatible(names: tuple[str, ...]) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(names))
    if len(names) > 1 and text_form(names) != "caption":
        raise ValueError(f"`{text_form(names)}` reads questions, not captions; give it an entry of its own")
    return names


Objective = Annotated[str, AnyCase, AfterValidator(_known), WithJsonSchema({"enum": [*HEAD_OF, *TARGETS]})]
Objectives = Annotated[tuple[Objective, ...], Field(min_length=1), CommaList, AfterValidator(_compatible)]
_Rate = Annotated[float, Field(gt=0, le=1)]


class MaskConfig(Settings):
    kinds: Annotated[tuple[Annotated[MaskKind, AnyCase], ...], Field(min_length=1), CommaList] = (
        "random",
        "block",
    )
    """Each sample draws one of these: `random`, `block`, `attended`."""
    patch_rate: _Rate = 0.15
    """The share of patches that a random or attended mask hides."""
    word_rate: _Rate = 0.15
    """The share of ordinary tokens that become [MASK]."""


class MatchingConfig(Settings):
    negatives: PositiveInt = 3
    """Captions that a video's own is set against in `vtm`. Fewer than `negative_group`."""
    negative_group: Annotated[int, Field(ge=2)] = 4
    """They come from the sample's run of this many slots of the batch."""
    hard: bool = False
    """Draw them in proportion to their `vtc` likelihood, in entries that have `vtc`."""
    both_ways: bool | None = None
    """Also set each caption's video against the others fused with it. By default in entries with `vtc`."""
    temperature: PositiveFloat = 0.05
    """Divides the matching head's output."""

    @model_validator(mode="after")
    def _group_has_enough(self) -> Self:
        if self.negatives >= self.negative_group:
            raise ValueError(
                f"{self.negatives} `negatives` need a `negative_group` of {self.negatives + 1} or more"
            )
        return self


def text_form(objectives: Collection[str]) -> TextForm:
    return "choice" if "choice" in objectives else "answer" if "answer" in objectives else "caption"


def visual_objectives(objectives: Collection[str]) -> list[str]:
    return [name for name in objectives if name in TARGETS]


def objective_problems(objectives: Collection[str], frames: int, masks: MaskConfig) -> list[str]:
    problems = []
    for name in visual_objectives(objectives):
        if TARGETS[name].span > frames:
            problems.append(
                f"`{name}` compares adjacent frames. Use it on videos, with `frames` of 2 or more."
            )
        if TARGETS[name].span > 1 and "attended" in masks.kinds:
            problems.append(f"`{name}` cannot count its targets under attended masks. Change `masks.kinds`.")
    return problems
