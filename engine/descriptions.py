"""model.json, which says what a saved model is: its format version, its task, and that task's own values."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from metaloom.datasets.files.text import read_text
from metaloom.errors import InputError

FORMAT_VERSION = 1
DESCRIPTION = "model.json"


def write_description(folder: Path, task: str, values: Mapping[str, Any]) -> None:
    text = json.dumps({"format_version": FORMAT_VERSION, "task": task, **values}, indent=1)
    (folder / DESCRIPTION).write_text(text + "\n", encoding="utf-8")


@contextlib.contextmanager
def reading_description(folder: Path, task: str | None = None) -> Iterator[dict[str, Any]]:
    """Gives the file's values. One that turns out missing or wrong inside the block means a damaged file."""
    path = folder / DESCRIPTION
    try:
        values = json.loads(read_text(path))
        if (version := values["format_version"]) > FORMAT_VERSION:
            raise InputError(f"{path} has format version {version}. Upgrade metaloom to read it.")
        if task and values["task"] != task:
            raise InputError(f"{folder} is a model of the {values['task']} task. Give one of {task}.")
        yield values
    except InputError:
        raise
    except (ValueError, LookupError, TypeError):
        raise InputError(f"{path} is damaged, or is not metaloom's. Copy the model again.") from None
