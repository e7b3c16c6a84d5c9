"""What a release offered must still be there. Never take a line out of interface-1.txt; add a file."""

import dataclasses
import inspect
import re
from pathlib import Path

import pytest
import typer.main

import metaloom
from metaloom.datasets.storage.dataset_yaml import DATASET_KEYS
from metaloom.models.tasks.registry import TASKS, task_class
from metaloom.tools.cli import app

ROOT = Path(__file__).resolve().parents[2]


def arguments(name, function):
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for place, each in enumerate(parameters, 1):
        by_place = each.kind is each.POSITIONAL_OR_KEYWORD
        yield name, f"{place}:{each.name}" if by_place else each.name


def python_names(name, value):
    """Each callable with its arguments, and each class with its members."""
    if inspect.isfunction(value) or dataclasses.is_dataclass(value) or "__init__" in vars(value):
        yield from arguments(f"{name}()", value)
    if inspect.isclass(value):
        fields = [key for kind in value.__mro__ for key in inspect.get_annotations(kind)]
        for member in sorted({*dir(value), *fields}):
            if not member.startswith("_"):
                yield name, member
                if inspect.isfunction(method := getattr(value, member, None)):
                    yield from arguments(f"{name}.{member}()", method)


def flags(name, command):
    for parameter in command.params:
        yield from ((name, flag) for flag in (*parameter.opts, *parameter.secondary_opts) if flag[0] == "-")
    for word, inner in getattr(command, "commands", {}).items():
        yield name, word
        yield from flags(f"{name} {word}", inner)


def keys(name, settings):
    schema = settings.model_json_schema()

    def within(section, path):
        if "$ref" in section:
            yield from within(schema["$defs"][section["$ref"].rpartition("/")[2]], path)
        for form in section.get("anyOf", []):
            yield from within(form, path)
        if isinstance(entries := section.get("additionalProperties"), dict):
            yield from within(entries, f"{path}.NAME")
        for key, value in section.get("properties", {}).items():
            yield path, key
            yield from within(value, f"{path}.{key}")

    return within(schema, name)


def interface():
    for name in metaloom.__all__:
        yield "import", name
        if name != "ConfigPath":  # An annotation.
            yield from python_names(name, getattr(metaloom, name))
    yield from flags("metaloom", typer.main.get_command(app))
    yield from (("dataset yaml", key) for key in DATASET_KEYS)
    for name in TASKS:
        task = task_class(name, name)
        yield from keys(f"{name} config", task.config_class)
        if trained := task.trained_class:
            yield from python_names(f"{name} model", trained)
            yield from keys(f"{name} eval", trained.eval_settings)
            yield from keys(f"{name} predict", trained.predict_settings)


@pytest.fixture(scope="module")
def offered():
    return set(interface())


@pytest.mark.parametrize(
    "release", sorted(Path(__file__).parent.glob("interface-*.txt")), ids=lambda p: p.stem
)
def test_all_that_was_released_is_still_offered(offered, release):
    lines = [line.partition(": ") for line in release.read_text().splitlines() if line and line[0] != "#"]
    released = {(owner, word) for owner, _, words in lines for word in words.split()}
    assert len(released) > 100
    assert sorted(released - offered) == []


def test_docs_and_messages_name_only_flags_that_exist(offered):
    patterns = ["README.md", "docs/**/*.md", "yaml/**/*.yaml"]
    patterns += [f"{layer}/**/*.py" for layer in ("datasets", "engine", "models", "tools")]
    named = {
        (command, flag)
        for pattern in patterns
        for path in ROOT.glob(pattern)
        for command, rest in re.findall(r"\b(metaloom (?:data )?[a-z]+)( [^`\n]*)", path.read_text())
        for flag in re.findall(r" (--[a-z-]+)", rest)
    }
    assert ("metaloom data pack", "--captions") in named
    assert sorted(named - offered) == []
