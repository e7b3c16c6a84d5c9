"""The visual targets by the names of their objectives."""

import torch

from metaloom.errors import InputError, did_you_mean
from metaloom.models.tasks.pretrain.objectives.targets.base import TargetsConfig, VisualTarget
from metaloom.models.tasks.pretrain.objectives.targets.depth import DepthTarget
from metaloom.models.tasks.pretrain.objectives.targets.feature import FeatureTarget
from metaloom.models.tasks.pretrain.objectives.targets.flow import FlowTarget
from metaloom.models.tasks.pretrain.objectives.targets.hog import HogImageTarget, HogTarget
from metaloom.models.tasks.pretrain.objectives.targets.pixel import PixelTarget
from metaloom.models.tasks.pretrain.objectives.targets.vq import VqTarget

TARGETS: dict[str, type[VisualTarget]] = {
    "mvm_pixel": PixelTarget,
    "mvm_hog": HogTarget,
    "mvm_hog_image": HogImageTarget,
    "mvm_vq": VqTarget,
    "mvm_feature": FeatureTarget,
    "mvm_depth": DepthTarget,
    "mvm_flow": FlowTarget,
}


def target_problems(name: str, config: TargetsConfig) -> list[str]:
    """What would stop a target from being built, found without loading any model."""
    if name not in TARGETS:
        return [f"'{name}' is not a visual target.{did_you_mean(name, TARGETS)}"]
    try:
        TARGETS[name].check(config)
    except InputError as error:
        return [f"{name}: {problem}" for problem in error.problems]
    return []


def build_target(name: str, config: TargetsConfig) -> VisualTarget:
    """A frozen target, on the CPU. Building it leaves torch's random state as it was."""
    if problems := target_problems(name, config):
        raise InputError(*problems)
    with torch.random.fork_rng(devices=[]):
        return TARGETS[name](config).requires_grad_(False).eval()
