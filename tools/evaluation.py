"""`metaloom eval`: a saved model on any datasets, with the code that validates during training."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from metaloom.datasets.errors import InputError
from metaloom.datasets.lint.checks import start_up_errors
from metaloom.datasets.tsv_dataset import TsvDataset
from metaloom.engine import durable
from metaloom.engine.config_files import ConfigSource
from metaloom.engine.evaluation import Evaluator
from metaloom.engine.exports import find_model
from metaloom.engine.machine import Machine, MachineConfig
from metaloom.engine.problems import Problems
from metaloom.engine.ranks import joined_ranks
from metaloom.models.description import Description, load_model
from metaloom.models.evaluations.config import EvaluationSettings
from metaloom.models.evaluations.validation_set import ValidationSet
from metaloom.models.objectives import visual_objectives
from metaloom.models.targets.registry import build_target, target_problems


class EvalConfig(EvaluationSettings, MachineConfig):
    pass


def evaluate_model(
    path: Path, data: Sequence[Path], overrides: Sequence[str], predictions: Path | None
) -> list[dict[str, Any]]:
    folder = find_model(path)
    description = Description.read(folder)
    config, sets = _check(description, data, overrides)
    if predictions and (predictions.is_dir() or not predictions.parent.is_dir()):
        raise InputError(f"--predictions: cannot write {predictions}. Name a file in a folder that exists.")

    machine = Machine(config)
    with joined_ranks(machine.device, config.rank_timeout) as ranks:
        if errors := ranks.on_first(lambda: start_up_errors(data)):
            raise InputError(*errors)
        model = load_model(folder)[0].to(machine.device)
        names = visual_objectives({name for each in sets for name in each.usage.objectives})
        targets = {
            name: build_target(name, description.procedure.targets).to(machine.device) for name in names
        }
        results = [(each.name, each.evaluate(model, targets, Evaluator(machine, ranks))) for each in sets]
        if predictions:
            lines = (
                json.dumps({"dataset": name, **row}) + "\n" for name, s in results for row in s.predictions
            )
            ranks.on_first(lambda: durable.replace_text(predictions, "".join(lines)))
    return [{"dataset": name, **scores.as_json()} for name, scores in results]


def _check(
    description: Description, data: Sequence[Path], overrides: Sequence[str]
) -> tuple[EvalConfig, list[ValidationSet]]:
    source = ConfigSource("")
    source.add_overrides(overrides)
    problems = Problems(source)
    config = problems.validate(EvalConfig)
    architecture, procedure = description.architecture, description.procedure
    with problems.at("max_tokens"):
        architecture.text.check_length(config.max_tokens or procedure.max_tokens)
    sets = []
    for path in data:
        with problems.at():
            dataset = TsvDataset(path, config.captions)
            heads = architecture.heads.names()
            sets.append(ValidationSet(str(path), dataset, config, procedure, description.tokenizer, heads))
            for name in visual_objectives(sets[-1].usage.objectives):
                fix = "To do without it, name the others in `objectives=`."
                problems.add(f"{text} {fix}" for text in target_problems(name, procedure.targets))
    problems.raise_if_any()
    return config, sets
