"""`metaloom eval`: a saved model on any datasets, with the code that validates during training."""

import json
import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from metaloom.datasets.files import atomic
from metaloom.engine.config.reading import Problems
from metaloom.engine.config.resolved import is_default
from metaloom.engine.config.settings import Settings
from metaloom.engine.config.source import ConfigSource, Written
from metaloom.engine.distributed.ranks import joined_ranks
from metaloom.engine.evaluation.evaluator import Evaluator, Scores
from metaloom.engine.evaluation.outputs import write_files
from metaloom.engine.evaluation.run_sets import Entries, sets_of
from metaloom.engine.machine import Machine, MachineConfig
from metaloom.errors import InputError
from metaloom.models.tasks.registry import trained_class_of

logger = logging.getLogger("metaloom")


def evaluate_model(
    path: Path, data: Sequence[Path], overrides: Sequence[str], predictions: Path | None, out: Path | None
) -> list[dict[str, Any]]:
    if predictions and (predictions.is_dir() or not predictions.parent.is_dir()):
        raise InputError(f"--predictions: cannot write {predictions}. Name a file in a folder that exists.")
    if out and out.is_file():
        raise InputError(f"--out: {out} is a file. Name a folder.")
    folder, trained_class = trained_class_of(path)
    problems = Problems.in_overrides(overrides)
    config: Any = problems.validate(type("EvalConfig", (MachineConfig, trained_class.eval_settings), {}))
    problems.warnings.clear()  # Whether a setting acts depends on the others, which each dataset settles.
    trained, run_sets, sets = trained_class(folder), sets_of(folder), []
    for dataset in data:
        source = _settings_in_run(dataset, run_sets, config)
        source.add_overrides(overrides)
        settings = problems.about(source, part="").validate(type(config))
        with problems.at():
            sets.append(trained.validation(dataset, settings))
            sets[-1].check_settings(problems)
    problems.raise_if_any()

    machine = Machine(config)
    with joined_ranks(machine.device, config.rank_timeout) as ranks:
        if errors := ranks.on_first(lambda: [error for each in sets for error in each.check_files()]):
            raise InputError(*errors)
        model, evaluator = trained.module.to(machine.device), Evaluator(machine, ranks)
        scores = [ranks.together(partial(each.evaluate, model, evaluator)) for each in sets]
        results = list(zip(data, scores, strict=True))
        ranks.on_first(lambda: _write(results, predictions, out))
    return [{"dataset": str(dataset), **scores.as_json()} for dataset, scores in results]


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


def _write(results: list[tuple[Path, Scores]], predictions: Path | None, out: Path | None) -> None:
    if predictions:
        rows = ({"dataset": str(dataset), **row} for dataset, scores in results for row in scores.predictions)
        atomic.replace_text(predictions, "".join(json.dumps(row) + "\n" for row in rows))
    for number, (dataset, scores) in enumerate(results if out else (), 1):
        assert out
        write_files(out / f"{number}-{dataset.stem}" if len(results) > 1 else out, scores.files)
