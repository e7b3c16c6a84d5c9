"""From gradients to new weights: parameter groups, the schedule, loss scaling, clipping and skipping."""

import math
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor, nn

from metaloom.datasets.errors import InputError, did_you_mean
from metaloom.engine.settings import AnyCase, Settings

_Beta = Annotated[float, Field(ge=0, lt=1)]
_FIRST_LOSS_SCALE = 2.0**16
_STEPS_TO_DOUBLE_SCALE = 2000


class GroupConfig(Settings):
    lr_scale: NonNegativeFloat = 1.0
    """Multiplies the learning rate."""
    weight_decay: NonNegativeFloat | None = None
    """Replaces the optimiser's."""


class OptimizerConfig(Settings):
    """AdamW."""

    lr: PositiveFloat = 5e-5
    """The peak learning rate."""
    betas: tuple[_Beta, _Beta] = (0.9, 0.98)
    """Decay rates of the two moments."""
    eps: PositiveFloat = 1e-8
    """Added to the denominator."""
    weight_decay: NonNegativeFloat = 1e-3
    """Never applied to biases and norms."""
    clip: NonNegativeFloat = 1.0
    """The largest gradient norm; 0 turns clipping off."""
    warmup: NonNegativeFloat = 0.1
    """Below 1, a fraction of the run; otherwise steps."""
    schedule: Annotated[Literal["linear", "cosine", "constant"], AnyCase] = "linear"
    """How the rate falls to zero after the warm-up."""
    groups: dict[str, GroupConfig] = Field(default_factory=dict)
    """Settings for the parameters under a dotted name, such as `vision`. The longest match wins."""

    def warmup_steps(self, total: int) -> int:
        return round(self.warmup * total if self.warmup < 1 else self.warmup)

    def rate(self, step: int, total: int) -> float:
        """The learning rate of the update that follows `step` finished ones."""
        warmup = self.warmup_steps(total)
        if step < warmup:
            return self.lr * (step + 1) / warmup
        done = (step - warmup) / max(1, total - warmup)
        factors = {"linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2, "constant": 1.0}
        return self.lr * factors[self.schedule]


class Updater:
    """Decides everything on the device, so that no step waits for it."""

    def __init__(self, model: nn.Module, config: OptimizerConfig, device: torch.device, fp16: bool) -> None:
        self._clip, self._fp16 = config.clip, fp16
        self._parameters = {name: value for name, value in model.named_parameters() if value.requires_grad}
        self._optimizer = torch.optim.AdamW(
            _groups(self._parameters, config), betas=config.betas, eps=config.eps, fused=True
        )
        # Adam would create these at a head's first use, and a checkpoint from before would not load.
        for parameter in self._parameters.values():
            self._optimizer.state[parameter] = {
                "step": torch.zeros((), device=device),
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
            }
        self._loss_scale = torch.tensor(_FIRST_LOSS_SCALE, device=device)
        self._steps_at_scale = torch.zeros((), device=device)

    def tensors(self) -> dict[str, Tensor]:
        """The state to save, or to load into."""
        moments = {
            f"optimizer/{name}/{kind}": value
            for name, parameter in self._parameters.items()
            for kind, value in self._optimizer.state[parameter].items()
        }
        return moments | {"loss_scale": self._loss_scale, "steps_at_scale": self._steps_at_scale}

    def backward(self, loss: Tensor) -> None:
        # A non-finite loss must spoil the gradient too: that is how every rank learns of it.
        poison = loss.detach() * 0
        (loss * (poison + (self._loss_scale if self._fp16 else 1))).backward()

    def update(self, rate: float) -> tuple[Tensor, Tensor]:
        """Applies and clears the gradients, unless they are not finite.

        Returns their norm, and whether a skip would only mean that fp16's loss scale was too high.
        """
        scale = self._loss_scale if self._fp16 else torch.ones_like(self._loss_scale)
        gradients = [value.grad for value in self._parameters.values() if value.grad is not None]
        norm: Any = nn.utils.get_total_norm(gradients)
        norm = (norm.full_tensor() if hasattr(norm, "full_tensor") else norm) / scale
        skipped, can_shrink = ~norm.isfinite(), scale > 1
        excess = ((norm + 1e-6) / self._clip).clamp(min=1) if self._clip else 1
        # The fused kernel reads these two, as it does for torch.amp.GradScaler.
        self._optimizer.grad_scale = scale * excess  # type: ignore[attr-defined]
        self._optimizer.found_inf = skipped.float()  # type: ignore[attr-defined]
        for group in self._optimizer.param_groups:
            group["lr"] = rate * group["lr_scale"]
        self._optimizer.step()
        self._optimizer.zero_grad()
        if self._fp16:
            self._adapt_scale(skipped)
        return norm, can_shrink

    def _adapt_scale(self, skipped: Tensor) -> None:
        self._steps_at_scale += 1
        grow = self._steps_at_scale >= _STEPS_TO_DOUBLE_SCALE
        self._loss_scale.mul_(torch.where(skipped, 0.5, 1.0 + grow)).clamp_(min=1)
        self._steps_at_scale *= ~(skipped | grow)


def _groups(parameters: dict[str, nn.Parameter], config: OptimizerConfig) -> list[dict[str, Any]]:
    members: dict[tuple[float, float], list[nn.Parameter]] = {}
    unused = set(config.groups)
    for name, parameter in parameters.items():
        matches = [prefix for prefix in config.groups if f"{name}.".startswith(f"{prefix}.")]
        unused -= set(matches)
        group = config.groups[max(matches, key=len)] if matches else GroupConfig()
        decay = config.weight_decay if group.weight_decay is None else group.weight_decay
        if parameter.ndim <= 1 or "bias" in name.rpartition(".")[2]:
            decay = 0.0
        members.setdefault((group.lr_scale, decay), []).append(parameter)
    if unused:
        prefixes = {name.rsplit(".", cut)[0] for name in parameters for cut in range(name.count(".") + 1)}
        raise InputError(
            *(
                f"optimizer.groups.{prefix}: no trainable parameter has this name."
                + (did_you_mean(prefix, prefixes) or " Remove the group.")
                for prefix in sorted(unused)
            )
        )
    return [
        {"params": group, "lr_scale": scale, "weight_decay": decay}
        for (scale, decay), group in members.items()
    ]
