"""Where the name of an objective meets its class."""

from collections.abc import Iterable
from typing import Annotated

from pydantic import AfterValidator, Field, WithJsonSchema

from metaloom.datasets.video_text.source import TextForm
from metaloom.engine.config.settings import AnyCase, CommaList
from metaloom.errors import did_you_mean
from metaloom.models.tasks.pretrain.objectives.base import Needs, Objective
from metaloom.models.tasks.pretrain.objectives.contrast import Contrastive
from metaloom.models.tasks.pretrain.objectives.matching import LateMatching, Matching, MultipleChoice
from metaloom.models.tasks.pretrain.objectives.targets.align import AlignTarget
from metaloom.models.tasks.pretrain.objectives.targets.base import TargetsConfig, VisualTarget
from metaloom.models.tasks.pretrain.objectives.targets.depth import DepthTarget
from metaloom.models.tasks.pretrain.objectives.targets.feature import FeatureTarget
from metaloom.models.tasks.pretrain.objectives.targets.flow import FlowTarget
from metaloom.models.tasks.pretrain.objectives.targets.hog import HogImageTarget, HogTarget
from metaloom.models.tasks.pretrain.objectives.targets.pixel import PixelTarget
from metaloom.models.tasks.pretrain.objectives.targets.vq import VqTarget
from metaloom.models.tasks.pretrain.objectives.visual import KeptPatches, MaskedPatches
from metaloom.models.tasks.pretrain.objectives.words import CausalMaskedWords, MaskedWords, OpenAnswer

OBJECTIVES: dict[str, Objective] = {
    objective.name: objective
    for objective in (
        MaskedWords("mlm"),
        CausalMaskedWords("causal_mlm"),
        Matching("vtm"),
        LateMatching("vtm_late"),
        Contrastive("vtc"),
        MultipleChoice("choice"),
        OpenAnswer("answer"),
        MaskedPatches("mvm_pixel", PixelTarget),
        MaskedPatches("mvm_hog", HogTarget),
        MaskedPatches("mvm_hog_image", HogImageTarget),
        MaskedPatches("mvm_vq", VqTarget),
        MaskedPatches("mvm_feature", FeatureTarget),
        MaskedPatches("mvm_depth", DepthTarget),
        MaskedPatches("mvm_flow", FlowTarget),
        KeptPatches("mvm_align", AlignTarget),
    )
}


def objectives_named(names: Iterable[str]) -> list[Objective]:
    return [OBJECTIVES[name] for name in names]


def needs_of(names: Iterable[str]) -> list[Needs]:
    return [OBJECTIVES[name].needs for name in names]


def text_form(names: Iterable[str]) -> TextForm:
    questions = (needs.text for needs in needs_of(names) if needs.text != "caption")
    return next(filter(None, questions), "caption")


def load_teachers(names: Iterable[str], config: TargetsConfig, patch: int) -> dict[str, VisualTarget]:
    teachers = {name: OBJECTIVES[name].load_teacher(config, patch) for name in names}
    return {name: teacher for name, teacher in teachers.items() if teacher is not None}


def _known(name: str) -> str:
    if name not in OBJECTIVES:
        hint = did_you_mean(name, OBJECTIVES) or f" Choose from {', '.join(OBJECTIVES)}."
        raise ValueError(f"'{name}' is not an objective.{hint}".rstrip("."))
    return name


def _compatible(names: tuple[str, ...]) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(names))
    if len(names) > 1 and text_form(names) != "caption":
        raise ValueError(f"`{text_form(names)}` reads questions, not captions; give it an entry of its own")
    return names


ObjectiveName = Annotated[str, AnyCase, AfterValidator(_known), WithJsonSchema({"enum": list(OBJECTIVES)})]
ObjectiveNames = Annotated[
    tuple[ObjectiveName, ...], Field(min_length=1), CommaList, AfterValidator(_compatible)
]
