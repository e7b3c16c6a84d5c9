"""From gradients to new weights: frozen parameters, groups, loss scaling, clipping and skipping."""

import logging
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from metaloom.engine.optimizer_config import OptimizerConfig
from metaloom.errors import InputError, did_you_mean

logger = logging.getLogger("metaloom")

_MOMENTS = {
    "adamw": ("exp_avg", "exp_avg_sq"),
    "adam": ("exp_avg", "exp_avg_sq"),
    "adamax": ("exp_avg", "exp_inf"),
    "sgd": ("momentum_buffer",),
}
_FIRST_LOSS_SCALE = 2.0**16
_STEPS_TO_DOUBLE_SCALE = 2000


class Updater:
    """Decides everything on the device, so that no step waits for it, except with Adamax and SGD.

    Those have no fused kernel that takes FSDP's shards, and only a fused one can skip a step by itself.
    """

    def __init__(self, model: nn.Module, config: OptimizerConfig, device: torch.device, fp16: bool) -> None:
        self._clip, self._fp16 = config.clip, fp16
        self._parameters = {name: value for name, value in model.named_parameters() if value.requires_grad}
        self._optimizer, self._is_fused = (
            _optimizer(self._parameters, config),
            config.kind in ("adamw", "adam"),
        )
        # torch would create these at a head's first use, and a checkpoint from before would not load.
        for parameter in self._parameters.values():
            state = {moment: torch.zeros_like(parameter) for moment in _MOMENTS[config.kind]}
            state["step"] = torch.zeros((), device=device if self._is_fused else "cpu")
            self._optimizer.state[parameter] = state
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
        for group in self._optimizer.param_groups:
            group["lr"] = rate * group["lr_scale"]
        if self._is_fused:
            # The kernel reads these two, as it does for torch.amp.GradScaler.
            self._optimizer.grad_scale = scale * excess  # type: ignore[attr-defined]
            self._optimizer.found_inf = skipped.float()  # type: ignore[attr-defined]
            self._optimizer.step()
        elif not skipped:
            for gradient in gradients:
                gradient.div_(scale * excess)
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


def freeze(model: nn.Module, prefixes: Collection[str]) -> None:
    # A parameter that two tasks share goes by either of its names.
    parameters = dict(model.named_parameters(remove_duplicate=False))
    _refuse_unknown(prefixes, parameters, "freeze: no parameter is named '{}'.")
    for name, parameter in parameters.items():
        if _matching(prefixes, name):
            parameter.requires_grad_(False)
    if not any(parameter.requires_grad for parameter in parameters.values()):
        raise InputError("freeze: nothing is left to train. Take a name out, or use `metaloom eval`.")


def _optimizer(parameters: dict[str, nn.Parameter], config: OptimizerConfig) -> torch.optim.Optimizer:
    groups = _groups(parameters, config)
    if config.kind == "sgd":
        return torch.optim.SGD(groups, momentum=config.momentum)
    if config.kind == "adamax":
        return torch.optim.Adamax(groups, betas=config.betas, eps=config.eps)
    adam = torch.optim.AdamW if config.kind == "adamw" else torch.optim.Adam
    return adam(groups, betas=config.betas, eps=config.eps, fused=True)


def _groups(parameters: dict[str, nn.Parameter], config: OptimizerConfig) -> list[dict[str, Any]]:
    _refuse_unknown(config.groups, parameters, "optimizer.groups.{}: no trainable parameter has this name.")
    members: dict[tuple[float, float], list[nn.Parameter]] = {}
    for name, parameter in parameters.items():
        group = max(_matching(config.groups, name), key=len, default=None)
        scale, decay = config.scale_and_decay(name, parameter.ndim, group)
        logger.debug("%s %s: rate x%g, decay %g", name, list(parameter.shape), scale, decay)
        members.setdefault((scale, decay), []).append(parameter)
    return [
        {"params": group, "lr_scale": scale, "weight_decay": decay}
        for (scale, decay), group in members.items()
    ]


def _matching(prefixes: Iterable[str], name: str) -> list[str]:
    return [prefix for prefix in prefixes if f"{name}.".startswith(f"{prefix}.")]


def _refuse_unknown(prefixes: Iterable[str], names: Iterable[str], message: str) -> None:
    known = {name.rsplit(".", cut)[0] for name in names for cut in range(name.count(".") + 1)}
    if unknown := sorted(set(prefixes) - known):
        raise InputError(*(message.format(p) + (did_you_mean(p, known) or " Remove it.") for p in unknown))
