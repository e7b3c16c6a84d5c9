"""`metaloom eval`: saved models on any datasets, with the code that validates during training."""

import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from metaloom.datasets.files import atomic
from metaloom.engine.config.reading import Problems
from metaloom.engine.config.resolved import is_default
from metaloom.engine.config.settings import Settings
from metaloom.engine.config.source import ConfigSource, Written
from metaloom.engine.distributed.ranks import joined_ranks
from metaloom.engine.evaluation.evaluator import Evaluator, Scores, Validation
from metaloom.engine.evaluation.outputs import write_files
from metaloom.engine.evaluation.run_sets import Entries, sets_of
from metaloom.engine.machine import Machine, MachineConfig, explaining_out_of_memory
from metaloom.engine.task import Trained
from metaloom.errors import InputError, RunError
from metaloom.models.tasks.registry import trained_class_of

logger = logging.getLogger("metaloom")


@dataclass(frozen=True)
class Result:
    model: Path
    dataset: Path
    scores: Scores | None
    error: Exception | None = None
    """Why there are no scores."""

    def as_json(self) -> dict[str, Any]:
        return {
            "dataset": str(self.dataset),
            **(self.scores.as_json() if self.scores else {"error": str(self.error)}),
        }


class _Checked(NamedTuple):
    path: Path
    trained: Trained
    sets: list[Validation]


def evaluate_models(
    models: Sequence[Path],
    data: Sequence[Path],
    overrides: Sequence[str],
    predictions: Path | None = None,
    out: Path | None = None,
) -> list[Result]:
    """Model by model, and for each the datasets in turn. All are checked before any is begun."""
    if predictions and (predictions.is_dir() or not predictions.parent.is_dir()):
        raise InputError(f"--predictions: cannot write {predictions}. Name a file in a folder that exists.")
    if out and out.is_file():
        raise InputError(f"--out: {out} is a file. Name a folder.")
    problems, waiting = Problems.in_overrides(overrides), []
    for path in models:
        config, checked = _checked(path, data, overrides, problems, is_alone=len(models) == 1)
        waiting.append(checked)
    del checked
    problems.raise_if_any()

    machine, results = Machine(config), list[Result]()
    with joined_ranks(machine.device, config.rank_timeout) as ranks:
        if errors := ranks.on_first(
            lambda: [error for each in waiting[0].sets for error in each.check_files()]
        ):
            raise InputError(*errors)
        while waiting:  # So that only one model is held at a time.
            results += _results(waiting.pop(0), data, Evaluator(machine, ranks))
        ranks.on_first(lambda: _write(results, len(data), predictions, out))
    return results


def raise_failures(results: Sequence[Result]) -> None:
    if failed := [result.error for result in results if not result.scores]:
        kind = InputError if all(isinstance(error, InputError) for error in failed) else RunError
        raise kind("\n".join(dict.fromkeys(map(str, failed))))


def _checked(
    path: Path, data: Sequence[Path], overrides: Sequence[str], problems: Problems, is_alone: bool
) -> tuple[Any, _Checked]:
    """Models that are compared get the same settings, and so none gets its own run's."""
    folder, trained_class = trained_class_of(path)
    known = len(problems.warnings)
    config: Any = problems.validate(type("EvalConfig", (MachineConfig, trained_class.eval_settings), {}))
    del problems.warnings[known:]  # Whether a setting acts depends on the others, which each dataset settles.
    trained, run_sets, sets = trained_class(folder), sets_of(folder) if is_alone else {}, []
    for dataset in data:
        source = _settings_in_run(dataset, run_sets, config)
        source.add_overrides(overrides)
        settings = problems.about(source, part="").validate(type(config))
        with problems.at():
            sets.append(trained.validation(dataset, settings))
            sets[-1].check_settings(problems)
    return config, _Checked(path, trained, sets)


def _results(checked: _Checked, data: Sequence[Path], evaluator: Evaluator) -> Iterator[Result]:
    def evaluate(dataset: Path, validation: Validation) -> Scores:
        with explaining_out_of_memory(f"{checked.path} ran out of memory on {dataset}. Lower `batch`."):
            return validation.evaluate(checked.trained.module.to(evaluator.machine.device), evaluator)

    for dataset, validation in zip(data, checked.sets, strict=True):
        try:
            scores = evaluator.ranks.together(partial(evaluate, dataset, validation))
        except (InputError, RunError, OSError) as error:
            yield Result(checked.path, dataset, None, error)
        else:
            yield Result(checked.path, dataset, scores)


def _settings_in_run(dataset: Path, run_sets: Entries, given: Settings) -> ConfigSource:
    """Those that the run gave this dataset as a validation set. Of several, the set most like `given`."""
    source, asked = ConfigSource(""), given.model_dump(mode="json", exclude_unset=True).items()
    names = [name for name, entry in run_sets.items() if _is_same(dataset, entry.get("data"))]
    if not names:
        return source
    name = max(names, key=lambda name: sum(item in run_sets[name].items() for item in asked))
    fields = type(given).model_fields
    taken = {
        key: value
        for key, value in run_sets[name].items()
        if key in fields and not is_default(fields[key], value)
    }
    source.layers.append(Written.at(f"the run's val.{name}", taken).value)
    listed = (
        ", ".join(f"{key}={json.dumps(value)}" for key, value in taken.items()) or "all at their defaults"
    )
    logger.info(
        "%s is the run's val.%s, so that set's settings apply unless overridden: %s.", dataset, name, listed
    )
    return source


def _is_same(dataset: Path, written: object) -> bool:
    return isinstance(written, str) and dataset.resolve() == Path(written).resolve()


def _write(results: list[Result], datasets: int, predictions: Path | None, out: Path | None) -> None:
    has_several_models = len(results) > datasets
    if predictions and any(result.scores for result in results):
        rows = (
            {"model": str(result.model)} | row if has_several_models else row
            for result in results
            if result.scores
            for row in ({"dataset": str(result.dataset), **row} for row in result.scores.predictions)
        )
        atomic.replace_text(predictions, "".join(json.dumps(row) + "\n" for row in rows))
    for place, result in enumerate(results):
        if out and result.scores:
            folder = out / f"model-{place // datasets + 1}" if has_several_models else out
            own = folder / f"{place % datasets + 1}-{result.dataset.stem}" if datasets > 1 else folder
            write_files(own, result.scores.files)
