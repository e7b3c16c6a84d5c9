"""What a run folder says about its run, read without its data or its model. The run may be under way.

Its logs can be larger than memory, so each is read a line at a time and only summaries are kept.
"""

import contextlib
import json
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from metaloom.datasets.files.yaml import read_yaml
from metaloom.engine.checkpoint.exports import exported_step
from metaloom.engine.checkpoint.format import checkpoints_in, read_manifest
from metaloom.engine.checkpoint.train_state import flattened
from metaloom.engine.run_folder import RunFolder
from metaloom.errors import InputError
from metaloom.models.tasks.registry import task_class
from metaloom.tools.report.curve import Curve

Record = dict[str, Any]

PHASES = ("data", "forward", "backward", "update")
MOST_FAULTS = 50


@dataclass
class Share:
    """One dataset's steps so far."""

    planned: Curve = field(default_factory=Curve)
    taken: Curve = field(default_factory=Curve)
    largest_gap: float = 0

    def add(self, step: int, planned: float, taken: int) -> None:
        self.planned.add(step, self.planned.last + planned)
        self.taken.add(step, self.taken.last + taken)
        self.largest_gap = max(self.largest_gap, abs(self.planned.last - self.taken.last))


class Tail:
    """The last records of a log, and how many it has."""

    def __init__(self, records: Iterable[Record], most: int) -> None:
        numbered = deque(enumerate(records, 1), most)
        self.records = [record for _, record in numbered]
        self.count = numbered[-1][0] if numbered else 0


class Run:
    def __init__(self, path: Path, name: str) -> None:
        self.name, self.folder = name, RunFolder(path)
        folder = self.folder
        is_begun = folder.config.is_file() and folder.checkpoints.is_dir()
        if not (is_begun or folder.metrics.path.is_file()):
            raise InputError(f"{path} is not a run folder. Give the folder that a config's `output` names.")
        config = read_yaml(folder.config).data
        self._config = config
        self.settings = dict(flattened(config)) if isinstance(config, dict) else {}
        self.evaluations = Tail(folder.evaluations, 1)
        self.best_step = best_step(folder)
        self.best_score: float | None = None
        self.best_evaluation = next(
            (each for each in folder.evaluations if each["step"] == self.best_step), None
        )
        self.skipped_steps = Tail(folder.skipped_steps, MOST_FAULTS)
        self.bad_samples = Tail(folder.bad_samples, MOST_FAULTS)

        self.step = self.timed_steps = 0
        self.restarts: list[int] = []
        self.curves: dict[str, Curve] = defaultdict(Curve)
        self.mix: dict[str, Share] = defaultdict(Share)
        self.seconds = dict.fromkeys((*PHASES, "step"), 0.0)
        """Summed over the `timed_steps`."""
        for record in folder.metrics:
            self._add(record)

    def _add(self, record: Record) -> None:
        step = record["step"]
        self.step = max(self.step, step)
        for key, value in record.items():
            if isinstance(value, (int, float)):
                self.curves[key].add(step, value)
            if key.startswith("planned/"):  # A line has every dataset's plan, but only the steps taken.
                name = key.removeprefix("planned/")
                self.mix[name].add(step, value, record.get(f"mix/{name}", 0))
        if step == self.best_step:
            self.best_score = record.get("val/score", self.best_score)
        if "resumed_from" in record:
            self.restarts.append(int(record["resumed_from"]))
        if "time/step_s" in record:
            for phase in self.seconds:
                self.seconds[phase] += record[f"time/{phase}_s"] * (step - self.timed_steps)
            self.timed_steps = step

    @property
    def state(self) -> str:
        if exported_step(self.folder.model) == self.step:
            return "finished"
        return f"{self.curves['time/steps_left'].last:,.0f} steps to go" if self.timed_steps else "starting"

    def chosen_settings(self) -> set[str]:
        """The names of those that are not at their defaults, but for where its own files go."""
        try:
            config = task_class(self._config["task"], "").config_class.model_validate(self._config)
            chosen = dict(flattened(config.model_dump(mode="json", exclude_defaults=True)))
        except (ValueError, LookupError, TypeError):  # A task that is not installed here.
            chosen = self.settings
        return chosen.keys() - {"output", "cache_dir", "mirror"}

    def examples(self) -> dict[str, Any]:
        with contextlib.suppress(OSError, ValueError):
            return dict(json.loads(self.folder.examples.read_bytes()))
        return {}


def without_folders(value: Any) -> Any:
    """A path's last name, or for a run's model the run's name too."""
    if not (isinstance(value, str) and Path(value).is_absolute()):
        return value
    parts = Path(value).parts
    return "/".join(parts[-3 if "checkpoints" in parts[-2:-1] else -2 if parts[-1] == "model" else -1 :])


def best_step(folder: RunFolder) -> int | None:
    """As the newest whole checkpoint has it."""
    for checkpoint in reversed(checkpoints_in(folder.checkpoints).values()):
        with contextlib.suppress(InputError):
            return read_manifest(checkpoint).progress.best_step
    return None


def read_runs(paths: Iterable[Path]) -> list[Run]:
    """Each is named by as little of its path as tells it from the others."""
    folders = list(dict.fromkeys(path.resolve() for path in paths))
    depth = 1
    while len({folder.parts[-depth:] for folder in folders}) < len(folders):
        depth += 1
    return [Run(folder, str(Path(*folder.parts[-depth:]))) for folder in folders]
