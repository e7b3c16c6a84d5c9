"""The seam between a saved model and what uses it: `metaloom.load`, `eval` and `predict`."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from torch import nn

from metaloom.engine.config.settings import Settings
from metaloom.engine.evaluation.evaluator import Validation
from metaloom.errors import InputError


@dataclass(frozen=True)
class Prediction:
    values: dict[str, Any]
    """Printed, as JSON or as text."""
    files: dict[str, bytes] = field(default_factory=dict)
    """Written to the output folder, by file name."""


class Trained(ABC):
    """A subclass adds the methods that users of its task call."""

    eval_settings: ClassVar[type[Settings]] = Settings
    """The `key=value` settings of `metaloom eval`."""
    predict_settings: ClassVar[type[Settings]] = Settings
    """Those of `metaloom predict`."""

    module: nn.Module

    @abstractmethod
    def __init__(self, folder: Path) -> None:
        """Builds `module` offline from an export or a checkpoint, on the CPU and in evaluation mode."""

    def validation(self, data: Path, settings: Any) -> Validation:
        raise InputError("This model's task is evaluated only in training. Name the data under `val`.")

    def predictions(self, inputs: Sequence[Path], settings: Any) -> Iterator[Prediction]:
        raise InputError("This model's task has no `predict`. Use `metaloom eval`, or `metaloom.load`.")
