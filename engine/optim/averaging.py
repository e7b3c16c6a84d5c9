"""The weights that a run evaluates and exports: their moving average, blended with the source (WiSE-FT)."""

import contextlib
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from metaloom.engine.checkpoint.format import EMA_PREFIX, SOURCE_PREFIX
from metaloom.engine.checkpoint.train_state import TrainState
from metaloom.engine.distributed.ranks import own_shard
from metaloom.engine.optim.freezing import matching


class Averages:
    """Of the trainable parameters. Both start as the parameters are now, unless a checkpoint is loaded."""

    def __init__(self, model: nn.Module, state: TrainState, device: torch.device) -> None:
        self._decay, self._blend = state.ema_decay, state.source_blend
        named = model.named_parameters(remove_duplicate=False)
        self._parameters: dict[str, Tensor] = {name: value for name, value in named if value.requires_grad}
        trained = set(self._parameters.values())
        new = {value for name, value in self._parameters.items() if matching(state.new_parts, name)}
        self._ema = {value: value.detach().clone() for value in trained if self._decay}
        self._source = {value: value.detach().clone() for value in trained - new if self._blend}
        self._updates = torch.zeros((), dtype=torch.long, device=device)

    def tensors(self) -> dict[str, Tensor]:
        """The state to save, or to load into."""
        copies = {
            prefix + name: kept[parameter]
            for prefix, kept in ((EMA_PREFIX, self._ema), (SOURCE_PREFIX, self._source))
            for name, parameter in self._parameters.items()
            if parameter in kept
        }
        return copies | ({"ema_updates": self._updates} if self._ema else {})

    @torch.no_grad()
    def update(self, was_applied: Tensor) -> None:
        """After each optimiser step, without waiting for the device to say whether it was skipped."""
        if not self._ema:
            return
        self._updates += was_applied
        # At first a plain mean, or the starting weights would outweigh a short run.
        weight = (1 / self._updates.clamp(min=1)).clamp(min=1 - self._decay) * was_applied
        for parameter, average in self._ema.items():
            own_shard(average).lerp_(own_shard(parameter), weight)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Inside, the model has the averaged and blended weights in place of the trained ones."""
        trained = {value: value.detach().clone() for value in self._ema.keys() | self._source.keys()}
        try:
            for parameter in trained:
                tuned, source = self._ema.get(parameter, parameter.detach()), self._source.get(parameter)
                parameter.detach().copy_(_blended(tuned, source, self._blend))
            yield
        finally:
            for parameter, value in trained.items():
                parameter.detach().copy_(value)


def final_weights(
    trained: Mapping[str, Tensor], ema: Mapping[str, Tensor], source: Mapping[str, Tensor], state: TrainState
) -> dict[str, Tensor]:
    """What `Averages.applied` gives, from a checkpoint's tensors."""
    tuned = {**trained, **(ema if state.ema_decay else {})}
    return {name: _blended(value, source.get(name), state.source_blend) for name, value in tuned.items()}


def _blended(tuned: Tensor, source: Tensor | None, share: float) -> Tensor:
    """Unlike `lerp`, this rounds alike on shards and on whole tensors."""
    return tuned if source is None or not share else tuned * (1 - share) + source * share
