"""A whole task from outside metaloom: fit y = f(x) to a text file with `x y` on each line."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor, nn

import metaloom


class PointsEntry(metaloom.TrainEntry):
    data: metaloom.ConfigPath


class HeldOutEntry(metaloom.Settings):
    data: metaloom.ConfigPath


class CurveConfig(metaloom.RunConfig[PointsEntry, HeldOutEntry]):
    width: PositiveInt = 32


def read_numbers(path: Path, columns: int) -> Tensor:
    """[N, columns]. An InputError reaches the user as a message, without a traceback."""
    fix = f"Give a UTF-8 file with {columns} number(s) on each line."
    try:
        if not (lines := path.read_text(encoding="utf-8-sig").strip().splitlines()):
            raise ValueError("it is empty.")
        return torch.from_numpy(np.loadtxt(lines, np.float32, usecols=range(columns), ndmin=2))
    except (OSError, ValueError) as error:
        raise metaloom.InputError(f"{path}: {error} {fix}") from None


def make_network(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(1, width), nn.Tanh(), nn.Linear(width, 1))


def squared_errors(model: nn.Module, points: Tensor) -> Tensor:
    return (model(points[:, :1])[:, 0].float() - points[:, 1]).square()


class Points:
    """A source. It is pickled for loader workers, and any randomness must come from `rng`."""

    def __init__(self, path: Path) -> None:
        self._points = read_numbers(path, 2)
        self.fingerprint = hashlib.sha256(path.read_bytes()).hexdigest()

    def __len__(self) -> int:
        return len(self._points)

    def key(self, index: int) -> str:
        return f"point{index}"

    def example(self, index: int, rng: np.random.Generator) -> Tensor:
        return self._points[index]

    def collate(self, examples: list[Tensor]) -> Tensor:
        return torch.stack(examples)


class HeldOut(metaloom.Validation):
    def __init__(self, path: Path) -> None:
        self._name, self._points = str(path), Points(path)

    @property
    def fingerprint(self) -> str:
        return self._points.fingerprint

    @property
    def lower_is_better(self) -> list[str]:
        return ["error"]

    def metric_names(self) -> list[str]:
        return ["score", "error"]

    def evaluate(self, model: nn.Module, evaluator: metaloom.Evaluator) -> metaloom.Scores:
        # The ranks share the batches out, and each gets all the results.
        batches, bad = evaluator.map_source(
            self._name,
            self._points,
            range(len(self._points)),
            batch=64,
            work=lambda loaded: squared_errors(model, loaded.data).cpu().numpy(),
        )
        error = float(np.concatenate(batches).mean())
        scores = metaloom.Scores({"score": -error, "error": error})
        scores.leave_out(self._name, bad)
        return scores


class TrainedCurve(metaloom.Trained):
    """What `metaloom.load` returns, and what `metaloom eval` and `metaloom predict` use."""

    def __init__(self, folder: Path) -> None:
        with metaloom.reading_description(folder, "curve") as values:
            self.module = make_network(values["width"]).eval()
        self.module.load_state_dict(metaloom.read_weights(folder))

    def at(self, xs: Sequence[float]) -> list[float]:
        return self.module(torch.tensor(xs, dtype=torch.float32)[:, None])[:, 0].tolist()

    def validation(self, data: Path, settings: metaloom.Settings) -> HeldOut:
        return HeldOut(data)

    def predictions(
        self, inputs: Sequence[Path], settings: metaloom.Settings
    ) -> Iterator[metaloom.Prediction]:
        for path in inputs:
            try:
                yield metaloom.Prediction({"y": self.at(read_numbers(path, 1)[:, 0].tolist())})
            except metaloom.InputError as error:  # `predict` goes on to the next, and lists this one.
                yield metaloom.Prediction({}, error=str(error))


class CurveTask(metaloom.Task[nn.Module]):
    parts = ("0", "2")  # The model's top-level modules, which `freeze` and optimiser groups may name.
    config_class = CurveConfig
    trained_class = TrainedCurve
    config: CurveConfig

    def __init__(self, config: CurveConfig, problems: metaloom.Problems) -> None:
        self.config, self.loss_weights = config, {"fit": 1.0}
        self.entries: dict[str, metaloom.Entry] = {}
        self.validations: dict[str, HeldOut] = {}
        for name, entry in config.train.items():
            with problems.at("train", name, "data"):  # Notes an InputError with its config line, and goes on.
                self.entries[name] = entry.for_source(Points(entry.data))
        for name, held_out in config.val.items():
            with problems.at("val", name, "data"):
                self.validations[name] = HeldOut(held_out.data)

    def identity(self) -> dict[str, Any]:
        return {"width": self.config.width}

    def build_model(self, checkpoint: Path | None) -> nn.Module:
        return make_network(self.config.width)

    def objectives(self, name: str) -> list[str]:
        return ["fit"]

    def counts(self, batch: metaloom.MicroBatch) -> dict[str, int]:
        return {"fit": len(batch.data)}

    def losses(self, model: nn.Module, batch: metaloom.MicroBatch) -> dict[str, dict[str, Tensor]]:
        # A sum: the engine divides it by the `counts` of the whole step, over all ranks.
        return {"fit": {"loss": squared_errors(model, batch.data).sum()}}

    def describe(self, folder: Path) -> None:
        metaloom.write_description(folder, "curve", self.identity())
