"""`metaloom eval`: a saved model on any datasets, with the code that validates during training."""

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from metaloom.datasets.files import atomic
from metaloom.engine.config.reading import Problems
from metaloom.engine.distributed.ranks import joined_ranks
from metaloom.engine.evaluation.evaluator import Evaluator, Scores
from metaloom.engine.evaluation.outputs import write_files
from metaloom.engine.machine import Machine, MachineConfig
from metaloom.errors import InputError
from metaloom.models.tasks.registry import trained_class_of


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
    trained, sets = trained_class(folder), []
    for dataset in data:
        with problems.at():
            sets.append(trained.validation(dataset, config))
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


def _write(results: list[tuple[Path, Scores]], predictions: Path | None, out: Path | None) -> None:
    if predictions:
        rows = ({"dataset": str(dataset), **row} for dataset, scores in results for row in scores.predictions)
        atomic.replace_text(predictions, "".join(json.dumps(row) + "\n" for row in rows))
    for number, (dataset, scores) in enumerate(results if out else (), 1):
        assert out
        write_files(out / f"{number}-{dataset.stem}" if len(results) > 1 else out, scores.files)
