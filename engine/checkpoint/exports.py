"""Saved models: model.json, writing an export, and finding the model that a path means."""

import contextlib
import json
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor, nn

from metaloom.datasets.files import atomic
from metaloom.datasets.files.text import read_text
from metaloom.engine.checkpoint.format import (
    EMA_PREFIX,
    MANIFEST,
    MODEL_PREFIX,
    SOURCE_PREFIX,
    checkpoints_in,
    read_manifest,
    verify,
)
from metaloom.engine.checkpoint.names import stored_names
from metaloom.engine.distributed.ranks import Ranks
from metaloom.engine.optim.averaging import final_weights
from metaloom.errors import InputError, RunError

FORMAT_VERSION = 2
DESCRIPTION = "model.json"
WEIGHTS = "model.safetensors"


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


def export_model(model: nn.Module, describe: Callable[[Path], None], folder: Path, step: int = 0) -> None:
    try:
        with atomic.drafting(folder) as draft:
            draft.mkdir(parents=True)
            describe(draft)
            write_weights(stored_tensors(model), draft, step)
    except (OSError, safetensors.SafetensorError) as error:
        raise RunError(
            f"Could not write {folder}: {error}. Run the same command again once it can be."
        ) from None


def stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The format has no tied tensors, so each name gets a copy."""
    stored, own = stored_names(model), model.state_dict()
    return {stored(name): value.to("cpu", copy=True).contiguous() for name, value in own.items()}


def write_weights(tensors: dict[str, Tensor], folder: Path, step: int) -> None:
    """Beside a description."""
    safetensors.torch.save_file(tensors, folder / WEIGHTS, {"format": "pt", "step": str(step)})
    shutil.copymode(folder / DESCRIPTION, folder / WEIGHTS)  # The library writes for its owner alone.


def step_of(model: Path) -> int:
    """The training step of an export or a checkpoint, or of one task in those of a joint run."""
    whole = model.parent if (model.parent / DESCRIPTION).is_file() else model
    return read_manifest(whole).progress.step if (whole / MANIFEST).is_file() else exported_step(whole) or 0


def check_replaceable(folder: Path) -> None:
    """An export takes the place of its whole folder, which may hold nothing but an earlier import."""
    ours = {WEIGHTS, DESCRIPTION, "tokenizer.json"}
    names = {path.name for path in folder.iterdir()} if folder.is_dir() else set()
    if folder.is_file() or (names and (names != ours or exported_step(folder) != 0)):
        raise InputError(f"{folder} exists and would be overwritten. Choose a new or empty folder.")


def exported_step(folder: Path) -> int | None:
    """The training step of the export in `folder`, if there is a readable one."""
    try:
        with safetensors.safe_open(folder / WEIGHTS, "pt") as file:
            return int(file.metadata()["step"])
    except (OSError, safetensors.SafetensorError, TypeError, LookupError):
        return None


def find_model(path: Path) -> Path:
    """An export or a checkpoint stands for itself, and a run folder for its latest weights."""
    if (path / DESCRIPTION).is_file():
        return path
    candidates = checkpoints_in(path / "checkpoints")
    if (step := exported_step(path / "model")) is not None:
        candidates[step] = path / "model"
    if candidates:
        return candidates[max(candidates)]
    if path.is_file():
        raise InputError(
            f"{path} is a file. Give a model's folder; `metaloom import` converts a VIOLETv2 file."
        )
    state = "holds no model or checkpoint" if path.exists() else "does not exist"
    raise InputError(f"{path} {state}. Give a run folder or an exported model folder.")


def read_weights(folder: Path) -> dict[str, Tensor]:
    if not any((folder / name).exists() for name in (WEIGHTS, MANIFEST)):  # One task of a joint model.
        part = folder.resolve()
        if not (part.parent / DESCRIPTION).exists():
            raise InputError(
                f"{folder} has no {WEIGHTS}. Copy it again; for a task of a joint run, the folder above."
            )
        prefix, tensors = f"{part.name}.", read_weights(part.parent)
        return {name.removeprefix(prefix): tensors[name] for name in tensors if name.startswith(prefix)}
    if (folder / MANIFEST).is_file():
        from metaloom.engine.checkpoint import tensor_store  # Slow to import, and exports do without.

        state = verify(folder, Ranks()).progress
        trained, ema, source = (
            tensor_store.read_whole(folder, prefix) for prefix in (MODEL_PREFIX, EMA_PREFIX, SOURCE_PREFIX)
        )
        return final_weights(trained, ema, source, state)
    try:
        return safetensors.torch.load_file(folder / WEIGHTS)
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"{folder / WEIGHTS} cannot be read ({error}). Copy the model again.") from None
