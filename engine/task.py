"""The seam between the trainer and what it trains."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from torch import Tensor, nn

from metaloom.datasets.loader import Entry, MetaLoader, MicroBatch
from metaloom.datasets.plan import Origin
from metaloom.datasets.workers import Workers
from metaloom.engine.config import AnyRunConfig
from metaloom.engine.config_files import ConfigSource
from metaloom.engine.evaluation import Evaluator, Scores

Model = TypeVar("Model", bound=nn.Module)

Sums = dict[str, dict[str, Tensor]]
"""For each objective, its "loss" and other figures such as "accuracy", each summed over its targets."""


class Task(ABC, Generic[Model]):
    """A model, its data, its losses and its evaluation. Frozen teachers live here, outside the model."""

    parts: ClassVar[Collection[str]]
    """The model's top-level modules, which optimiser groups may name."""

    config: AnyRunConfig
    entries: Mapping[str, Entry]
    loss_weights: Mapping[str, float]
    """Every objective of the run."""
    starts_from_weights: bool

    @abstractmethod
    def __init__(self, source: ConfigSource) -> None:
        """Checks the config and opens the data, building no model. Raises one InputError for all problems."""

    def loader(self, origin: Origin, rank: int = 0, world_size: int = 1, workers: Workers | int = 0) -> MetaLoader:
        config = self.config
        return MetaLoader(
            self.entries,
            seed=config.seed,
            order=config.order,
            temperature=config.temperature,
            rank=rank,
            world_size=world_size,
            workers=workers,
            origin=origin,
        )

    @abstractmethod
    def check_files(self) -> list[str]:
        """Problems that take reading some data to find. One rank looks, before training starts."""

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """What must stay the same for a checkpoint to fit, as JSON."""

    @abstractmethod
    def build_model(self, load_weights: bool) -> Model:
        """Starting weights are not wanted when a checkpoint is about to replace them."""

    @abstractmethod
    def prepare(self, model: Model, evaluator: Evaluator) -> None:
        """Runs on every rank before the first step, with the whole model on its device."""

    @abstractmethod
    def blocks(self, model: Model) -> list[nn.Module]:
        """The modules that FSDP gathers one at a time."""

    @abstractmethod
    def counts(self, batch: MicroBatch) -> dict[str, int]:
        """How many targets each objective has in a batch that is still on the CPU."""

    @abstractmethod
    def losses(self, model: Model, batch: MicroBatch) -> Sums:
        """Which heads run may depend on `batch.dataset`, but never on the data."""

    @abstractmethod
    def metric_names(self, name: str) -> Collection[str]:
        """What `evaluate` can report for a validation set, including its headline "score"."""

    @abstractmethod
    def evaluate(self, model: Model, name: str, evaluator: Evaluator) -> Scores: ...

    @abstractmethod
    def describe(self, folder: Path) -> None:
        """Writes everything but the weights that loading the model offline takes."""
