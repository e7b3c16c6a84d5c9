"""`metaloom predict`: a saved model of any task on new input."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from metaloom.engine.config.reading import Problems
from metaloom.engine.evaluation.outputs import file_name, write_files
from metaloom.errors import InputError, RunError
from metaloom.models.tasks.registry import trained_class_of


def predict_with(
    model: Path, inputs: Sequence[Path], overrides: Sequence[str], out: Path
) -> Iterator[dict[str, Any]]:
    folder, trained_class = trained_class_of(model)
    problems = Problems.in_overrides(overrides)
    settings = problems.validate(trained_class.predict_settings)
    problems.add(f"{path} does not exist. Check its spelling." for path in inputs if not path.exists())
    if out.is_file():
        problems.add([f"--out: {out} is a file. Name a folder."])
    problems.raise_if_any()

    taken, errors = {path.resolve() for path in inputs}, []
    for prediction in trained_class(folder).predictions(inputs, settings):
        if prediction.error:
            errors.append(prediction.error)
            continue
        for name in prediction.files:
            if (path := (out / file_name(name)).resolve()) in taken:
                clash = f"{path} is an input, or another input's result. Rename one, or choose another --out."
                raise InputError(*errors, clash)
            taken.add(path)
        written = write_files(out, prediction.files)
        yield prediction.values | ({"files": list(map(str, written))} if written else {})
    if errors:
        raise RunError(
            "\n".join([*errors, f"{len(errors):,} input(s) could not be used, and were left out."])
        )
