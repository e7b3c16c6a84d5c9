"""Where a config's `task` meets its class."""

import os
from collections.abc import Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from metaloom.datasets.errors import InputError, did_you_mean
from metaloom.engine.config_files import ConfigSource
from metaloom.engine.task import Task

TASKS = {"pretrain": "metaloom.models.tasks.pretrain.task:PretrainTask"}


def open_task(config: str | os.PathLike[str], overrides: Sequence[str], ranks: int | None) -> Task[Any]:
    source = ConfigSource(str(config))
    source.add_file(Path(config))
    source.add_overrides(overrides)
    name = str(source.get("task", "pretrain")).lower()
    if name not in TASKS:
        hint = did_you_mean(name, TASKS) or f" Choose from {', '.join(TASKS)}."
        raise InputError(f"{source.place('task')}: there is no task '{name}'.{hint}")
    task_class: type[Task[Any]] = resolve_name(TASKS[name])
    return task_class.from_source(source, ranks)
