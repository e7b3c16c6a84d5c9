"""The optimiser's settings: its kind, each parameter's rate and decay, and the schedule."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from metaloom.engine.config.settings import AnyCase, CommaList, Settings

_Beta = Annotated[float, Field(ge=0, lt=1)]


class GroupConfig(Settings):
    lr_scale: NonNegativeFloat = 1.0
    """Multiplies the learning rate."""
    weight_decay: NonNegativeFloat | None = None
    """Replaces the optimiser's. For a bias or a norm, only if the group is that one parameter."""
    bias_lr_scale: NonNegativeFloat | None = None
    """Replaces the optimiser's."""
    bias_weight_decay: NonNegativeFloat | None = None
    """Replaces the optimiser's."""


class OptimizerConfig(Settings):
    kind: Annotated[Literal["adamw", "adam", "adamax", "sgd"], AnyCase] = "adamw"
    """All but `adamw` add the weight decay to the gradient."""
    lr: PositiveFloat = 5e-5
    """The peak learning rate."""
    betas: tuple[_Beta, _Beta] = (0.9, 0.98)
    """Decay rates of the two moments."""
    eps: PositiveFloat = 1e-8
    """Added to the denominator."""
    momentum: _Beta = 0.9
    """For `sgd`."""
    weight_decay: NonNegativeFloat = 1e-3
    """For all but biases and norms."""
    bias_weight_decay: NonNegativeFloat = 0.0
    """For biases."""
    norm_weight_decay: NonNegativeFloat = 0.0
    """For the other vectors, which are mostly the norms' scales."""
    bias_lr_scale: NonNegativeFloat = 1.0
    """Multiplies the biases' learning rate."""
    clip: NonNegativeFloat = 1.0
    """The largest gradient norm; 0 turns clipping off."""
    warmup: NonNegativeFloat = 0.1
    """Below 1, a fraction of the run; otherwise steps."""
    warmup_from: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The fraction of `lr` from which the warm-up climbs."""
    schedule: Annotated[Literal["linear", "cosine", "constant", "step", "multistep"], AnyCase] = "linear"
    """After the warm-up: `linear` and `cosine` fall to zero, and `step` and `multistep` drop by `gamma`."""
    drop_every: PositiveFloat | None = None
    """For `step`, counted from the end of the warm-up. Steps, or a fraction of the run."""
    milestones: Annotated[tuple[PositiveFloat, ...], CommaList] = ()
    """For `multistep`, counted from the start. Steps, or fractions of the run."""
    gamma: Annotated[float, Field(gt=0, le=1)] = 0.1
    """Multiplies the rate at each drop."""
    groups: dict[str, GroupConfig] = Field(default_factory=dict)
    """Settings for the parameters under a dotted name, such as `vision`. The longest match wins."""

    @model_validator(mode="after")
    def _schedule_is_complete(self) -> Self:
        for schedule, key in (("step", "drop_every"), ("multistep", "milestones")):
            if (self.schedule == schedule) != bool(getattr(self, key)):
                raise ValueError(f"`{key}` and `schedule: {schedule}` go together; give both or neither")
        return self

    def scale_and_decay(self, name: str, dimensions: int, prefix: str | None) -> tuple[float, float]:
        """For one parameter, which is in the group `prefix`."""
        group = self.groups[prefix] if prefix else GroupConfig()
        merged = self.model_copy(update=group.model_dump(exclude={"lr_scale"}, exclude_none=True))
        if "bias" in name.rpartition(".")[2]:
            scale, decay = group.lr_scale * merged.bias_lr_scale, merged.bias_weight_decay
        else:
            scale, decay = group.lr_scale, merged.weight_decay if dimensions > 1 else self.norm_weight_decay
        return scale, group.weight_decay if prefix == name and group.weight_decay is not None else decay

    def warmup_steps(self, total: int) -> int:
        return _steps(self.warmup, total)

    def rate(self, step: int, total: int) -> float:
        """The learning rate of the update that follows `step` finished ones."""
        warmup = self.warmup_steps(total)
        if step < warmup:
            return self.lr * (self.warmup_from + (1 - self.warmup_from) * (step + 1) / warmup)
        if self.drop_every:
            return self.lr * self.gamma ** ((step - warmup) // max(1, _steps(self.drop_every, total)))
        if self.milestones:
            return self.lr * self.gamma ** sum(step >= _steps(at, total) for at in self.milestones)
        done = (step - warmup) / max(1, total - warmup)
        factors = {"linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2, "constant": 1.0}
        return self.lr * factors[self.schedule]


def _steps(length: float, total: int) -> int:
    return round(length * total if length < 1 else length)
