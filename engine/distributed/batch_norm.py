"""BatchNorm in a run: statistics over all ranks, and none from a step that was skipped."""

import torch
import torch.distributed as dist
from torch import Tensor, nn

from metaloom.engine.distributed.ranks import Ranks, sum_over_ranks
from metaloom.engine.optim.freezing import is_frozen_norm
from metaloom.torch_internals import BatchNorm


class _SharedBatchNorm(BatchNorm):
    """Unlike torch's SyncBatchNorm it runs on a CPU too, and can leave a rank's filler samples out."""

    counts_samples = True

    def _check_input_dim(self, input: Tensor) -> None:
        pass

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return super().forward(input)
        values = input.float().movedim(1, -1)
        rows = values.flatten(0, -2)[: None if self.counts_samples else 0]
        totals = sum_over_ranks(nn.functional.pad(rows.sum(0), (0, 1), value=len(rows)))
        count = totals[-1].detach().clamp(min=1)
        mean = totals[:-1] / count
        variance = sum_over_ranks((rows - mean).square().sum(0)) / count
        self._track(mean.detach(), variance.detach() * count / (count - 1).clamp(min=1))
        values = (values - mean) * (variance + self.eps).rsqrt()
        return (values * self.weight + self.bias if self.affine else values).movedim(-1, 1).to(input.dtype)

    def _track(self, mean: Tensor, variance: Tensor) -> None:
        if self.running_mean is None or self.running_var is None or self.num_batches_tracked is None:
            return
        self.num_batches_tracked += 1
        for running, new in ((self.running_mean, mean), (self.running_var, variance)):
            running += (new - running) * (self.momentum or 1 / self.num_batches_tracked)


class BatchNorms:
    """All of one model's BatchNorm layers."""

    def __init__(self, model: nn.Module, share: bool) -> None:
        layers = [module for module in model.modules() if isinstance(module, BatchNorm)]
        training = [layer for layer in layers if not is_frozen_norm(layer)]
        self._shared: list[nn.Module] = list(training) if share else []
        for layer in self._shared:
            layer.__class__ = _SharedBatchNorm
        self._statistics = [buffer for layer in training for buffer in layer.buffers()]
        self._kept = [buffer.clone() for buffer in self._statistics]

    def count_samples(self, on: bool) -> None:
        for layer in self._shared:
            vars(layer)["counts_samples"] = on

    def keep_if(self, condition: Tensor) -> None:
        """Keeps the statistics gathered since the last call, or goes back to those of then."""
        for buffer, kept in zip(self._statistics, self._kept, strict=True):
            buffer.copy_(torch.where(condition, buffer, kept, out=kept))

    def agree(self, ranks: Ranks) -> None:
        """The first rank's statistics are the model's."""
        for buffer, kept in zip(self._statistics, self._kept, strict=True) if ranks.size > 1 else ():
            dist.broadcast(buffer, src=0)
            kept.copy_(buffer)
