"""What a run folder says about its run, read without its data or its model. The run may be under way."""

import contextlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

from metaloom.datasets.files.yaml import read_yaml
from metaloom.engine.checkpoint.exports import exported_step
from metaloom.engine.checkpoint.train_state import flattened
from metaloom.engine.run_folder import RunFolder
from metaloom.errors import InputError

Curve = tuple[list[int], list[float]]
"""Steps, and a value at each."""


@dataclass(frozen=True)
class Run:
    name: str
    folder: RunFolder
    settings: dict[str, Any]
    curves: dict[str, Curve]

    @classmethod
    def read(cls, path: Path, name: str) -> "Run":
        folder = RunFolder(path)
        if (
            not (folder.config.is_file() and folder.checkpoints.is_dir())
            and not folder.metrics.path.is_file()
        ):
            raise InputError(f"{path} is not a run folder. Give the folder that a config's `output` names.")
        config = read_yaml(folder.config).data
        curves: dict[str, Curve] = {}
        for record in folder.metrics.read():
            for key, value in record.items():
                if isinstance(value, int | float):
                    steps, values = curves.setdefault(key, ([], []))
                    steps.append(record["step"])
                    values.append(value)
        return cls(name, folder, dict(flattened(config)) if isinstance(config, dict) else {}, curves)

    def values(self, key: str) -> list[float]:
        return self.curves.get(key, ([], []))[1]

    def running_total(self, key: str) -> Curve:
        """At every logged step, since a line leaves out a dataset that had no step."""
        by_step = dict(zip(*self.curves.get(key, ([], [])), strict=True))
        steps = self.curves.get("time/step_s", ([], []))[0]
        return steps, list(accumulate(by_step.get(step, 0) for step in steps))

    def names_under(self, section: str) -> list[str]:
        return list(dict.fromkeys(key.split("/")[1] for key in self.curves if key.startswith(f"{section}/")))

    @property
    def step(self) -> int:
        return int(max(self.values("step"), default=0))

    @property
    def state(self) -> str:
        if exported_step(self.folder.model) == self.step:
            return "finished"
        return f"{self.values('time/steps_left')[-1]:,.0f} steps to go" if self.step else "starting"

    @property
    def restarts(self) -> list[int]:
        return [int(step) for step in self.values("resumed_from")]

    def examples(self) -> dict[str, Any]:
        with contextlib.suppress(OSError, ValueError):
            return dict(json.loads(self.folder.examples.read_bytes()))
        return {}


def read_runs(paths: Iterable[Path]) -> list[Run]:
    """Each is named by as little of its path as tells it from the others."""
    folders = list(dict.fromkeys(path.resolve() for path in paths))
    depth = 1
    while len({folder.parts[-depth:] for folder in folders}) < len(folders):
        depth += 1
    return [Run.read(folder, str(Path(*folder.parts[-depth:]))) for folder in folders]
