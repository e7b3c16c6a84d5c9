"""Reads a config from its files and overrides, and reports all that is wrong with it, each with its place."""

import contextlib
import copy
import re
import types
import typing
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from metaloom.datasets.files.yaml import parse_yaml_value, read_yaml
from metaloom.engine.config.settings import TextFromFile
from metaloom.errors import InputError, did_you_mean

KeyPath = tuple[str, ...]

_ALTERNATIVES = {"steps": "epochs", "epochs": "steps"}


@dataclass
class ConfigSource:
    """Merged but unchecked values, with the place where each was written."""

    name: str
    values: dict[Any, Any] = field(default_factory=dict)
    _places: dict[KeyPath, str] = field(default_factory=dict)

    def add_file(self, path: Path, extending: tuple[Path, ...] = ()) -> None:
        if path.resolve() in extending:
            raise InputError(
                f"{path}: this config extends itself. Remove the `extends` that closes the loop."
            )
        document = read_yaml(path)
        if not isinstance(document.data, dict):
            raise InputError(f"{path}: a config is a map of `key: value` lines. See docs/configuration.md.")
        values = _marked(document.data, path.parent.absolute())
        base = values.pop(spelling("extends", values), None)
        if base is not None:
            base_path = path.parent / Path(str(base)).expanduser()
            if not base_path.is_file():
                raise InputError(f"{path}: extends: there is no file {base_path}. Give one config's path.")
            self.add_file(base_path, (*extending, path.resolve()))
        self._add(values)
        self._places |= {_folded(keys): f"{path}, line {line}" for keys, line in document.lines.items()}

    def add_overrides(self, overrides: Sequence[str]) -> None:
        for override in overrides:
            dotted, equals, text = override.partition("=")
            keys = dotted.strip().split(".")
            if not equals or not all(keys):
                raise InputError(f"'{override}' is not a setting. Write key=value, as in optimizer.lr=1e-4.")
            if keys[:2] == ["optimizer", "groups"] and len(keys) > 4:  # A group's name may hold dots.
                keys[2:-1] = [".".join(keys[2:-1])]
            value = _command_line_value(_folded(keys), text)
            for key in reversed(keys):
                value = {key: value}
            self._add(value)
            path = _folded(keys)
            self._places = {
                known: place for known, place in self._places.items() if known[: len(path)] != path
            }
            self._places[path] = "command line"
            for length in range(1, len(path)):
                self._places.setdefault(path[:length], "command line")

    def get(self, key: str, default: Any = None) -> Any:
        return self.values.get(spelling(key, self.values), default)

    def moved_up(self, section: KeyPath, values: dict[Any, Any]) -> "ConfigSource":
        """A config of `values`, in which the keys under `section` stand at the top."""
        depth, section = len(section), _folded(section)
        inside = {keys[depth:]: place for keys, place in self._places.items() if keys[:depth] == section}
        return ConfigSource(self.name, values, self._places | inside)

    def place(self, *keys: str | int) -> str:
        """The start of a message about a setting: where it was written, and its dotted name."""
        path = _folded(keys)
        known = (self._places[path[:n]] for n in range(len(path), 0, -1) if path[:n] in self._places)
        return ": ".join(filter(None, [next(known, self.name), ".".join(map(str, keys))]))

    def _add(self, values: dict[Any, Any]) -> None:
        for key, other in _ALTERNATIVES.items():
            if values.get(spelling(key, values)) is not None:
                self.values.pop(spelling(other, self.values), None)
        _merge(self.values, values)


def _command_line_value(keys: KeyPath, text: str) -> Any:
    """Lists and maps need their brackets, so that `prompt=answer this:` stays text."""
    is_text_key = keys[-1] in ("output", "prompt", "name") or keys in (("text",), ("motion_type",))
    if text.lstrip().startswith("{" if is_text_key else ("[", "{")) and not re.match(r"\s*\{\}.", text):
        return parse_yaml_value(text)
    with contextlib.suppress(InputError):
        value = parse_yaml_value(text)
        if (
            value is None
            or (isinstance(value, int | float) and not is_text_key)
            or text.startswith(("'", '"'))
        ):
            return value
    return text


def _merge(base: dict[Any, Any], changes: dict[Any, Any]) -> None:
    """Maps merge key by key, null takes a key back to its default, and anything else replaces."""
    for written, value in changes.items():
        key = spelling(written, base)
        if value is None:
            base.pop(key, None)
        elif isinstance(value, dict):
            is_schedule = value and all(isinstance(step, int) for step in value)
            if is_schedule or not isinstance(base.get(key), dict):
                base[key] = {}
            _merge(base[key], value)
        else:
            base[key] = value


def spelling(key: Any, values: dict[Any, Any]) -> Any:
    """`key` as `values` spells it."""
    return next((known for known in values if str(known).lower() == str(key).lower()), key)


def _folded(keys: Sequence[str | int]) -> KeyPath:
    return tuple(str(key).lower() for key in keys)


def _marked(value: Any, folder: Path) -> Any:
    if isinstance(value, dict):
        return {key: _marked(item, folder) for key, item in value.items()}
    if isinstance(value, list):
        return [_marked(item, folder) for item in value]
    if isinstance(value, str):
        value = TextFromFile(value)
        value.folder = folder
    return value


Config = TypeVar("Config", bound=BaseModel)

_STAND_INS: dict[str | int, Any] = {"output": "run", "steps": 1, "batch": 2}
"""For required settings, whose whole section would otherwise go unchecked."""


@dataclass
class Attempt:
    failed: bool = False


class Problems:
    def __init__(self, source: ConfigSource) -> None:
        self.source = source
        self._found: list[str] = []

    @classmethod
    def in_overrides(cls, overrides: Sequence[str]) -> "Problems":
        """For a command that takes `key=value` settings and no config."""
        source = ConfigSource("")
        source.add_overrides(overrides)
        return cls(source)

    def about(self, source: ConfigSource) -> "Problems":
        """For a config within this one, whose problems go on the same list."""
        inner = Problems(source)
        inner._found = self._found
        return inner

    def validate(self, config_class: type[Config]) -> Config:
        """The config. Wrong settings are noted and then left out, so that the files get checked too."""
        values = copy.deepcopy(self.source.values)
        tried: set[str] = set()
        while True:
            try:
                return config_class.model_validate(values)
            except ValidationError as error:
                wrong: dict[tuple[str | int, ...], str] = {}
                for details in error.errors():
                    keys, known = _follow(config_class, details["loc"])
                    wrong.setdefault(keys, _explain(details, known))
            # Later errors only follow from what was left out.
            for keys, explanation in () if tried else wrong.items():
                self.add([explanation + self._sibling_hint(keys)], *map(str, keys))
            tried.add(repr(values))
            # A rule about the whole config can send the mending round in a circle.
            if not sum(_mend(values, keys) for keys in wrong) or repr(values) in tried:
                raise InputError(*self._found)

    def _sibling_hint(self, keys: tuple[str | int, ...]) -> str:
        """An entry that lacks a required key is often a misspelling of another."""
        entries = self.source.get(str(keys[0])) if len(keys) == 3 else None
        if not isinstance(entries, dict) or not isinstance(entry := entries.get(keys[1]), dict):
            return ""
        others = [str(name) for name in entries if name != keys[1]]
        return "" if spelling(keys[2], entry) in entry else did_you_mean(str(keys[1]), others)

    def add(self, problems: Iterable[str], *keys: str) -> None:
        """Each problem is put under the setting `keys`, with the place where that was written."""
        place, own_name = self.source.place(*keys), ".".join(keys) + ": "
        self._found += [": ".join(filter(None, [place, text.removeprefix(own_name)])) for text in problems]

    @contextlib.contextmanager
    def at(self, *keys: str) -> Iterator[Attempt]:
        """Notes an InputError raised inside, and goes on."""
        attempt = Attempt()
        try:
            yield attempt
        except InputError as error:
            attempt.failed = True
            self.add(error.problems, *keys)

    def raise_if_any(self) -> None:
        if self._found:
            raise InputError(*dict.fromkeys(self._found))


def from_keywords(config_class: type[Config], keywords: Mapping[str, object]) -> Config:
    """Settings given in a call, checked as if on the command line. None keeps the default."""
    given = [f"{key}={value}" for key, value in keywords.items() if value is not None]
    problems = Problems.in_overrides(given)
    settings = problems.validate(config_class)
    problems.raise_if_any()
    return settings


def _mend(values: dict[Any, Any], keys: tuple[str | int, ...]) -> bool:
    """Changes a wrong setting to one that lets checking go on. False when there is nothing left to try."""
    if not keys:  # The config as a whole: usually the run has no length, or two.
        return values.pop(spelling("epochs", values), None) is not None or _mend(values, ("steps",))
    section: Any = values
    for key in keys[:-1]:
        section = section.get(spelling(key, section)) if isinstance(section, dict) else None
    if (
        keys[-1] in _STAND_INS
        and isinstance(section, dict)
        and section.get(key := spelling(keys[-1], section)) != _STAND_INS[keys[-1]]
    ):
        section[key] = _STAND_INS[keys[-1]]
        return True
    return _remove(values, keys)


def _remove(values: Any, keys: tuple[str | int, ...]) -> bool:
    """Removes the setting, or if it is missing the section that lacks it."""
    if not keys or not isinstance(values, dict) or (key := spelling(keys[0], values)) not in values:
        return False
    if not _remove(values[key], keys[1:]):
        del values[key]
    return True


def _follow(annotation: Any, location: tuple[str | int, ...]) -> tuple[tuple[str | int, ...], list[str]]:
    """The keys of an error's location without pydantic's own labels, and the keys known beside the last."""
    known: list[str] = []
    for depth, key in enumerate(location):
        choices = list(_alternatives(annotation))
        section = next((c for c in choices if isinstance(c, type) and issubclass(c, BaseModel)), None)
        if section is not None:
            known = list(section.model_fields)
            annotation = section.model_fields[str(key)].annotation if key in known else None
        elif len(choices) == 1 and typing.get_origin(choices[0]) is dict:
            annotation = typing.get_args(choices[0])[1]
        else:
            return location[:depth], known
    return location, known


def _alternatives(annotation: Any) -> Iterator[Any]:
    origin = typing.get_origin(annotation)
    if origin is typing.Annotated:
        yield from _alternatives(typing.get_args(annotation)[0])
    elif origin in (typing.Union, types.UnionType):
        for member in typing.get_args(annotation):
            yield from _alternatives(member)
    elif annotation is not type(None):
        yield annotation


def _explain(details: ErrorDetails, known: list[str]) -> str:
    kind, given = details["type"], details["input"]
    if kind == "extra_forbidden":
        hint = did_you_mean(str(details["loc"][-1]), known) or f" The keys here are {', '.join(known)}."
        return f"unknown key.{hint}"
    if kind == "missing":
        return "this key is required. Add it."
    if kind in ("model_type", "dict_type"):
        return f"expected `key: value` settings here, not {given!r}."
    if kind == "string_pattern_mismatch":
        return "a name cannot hold spaces or slashes, or start with a dot. Rename it."
    message = details["msg"].removeprefix("Value error, ").replace("Input should be", "expected").rstrip(".")
    if message.endswith("?"):
        return message
    if kind == "literal_error":
        choices = details["ctx"]["expected"].replace(" or ", ", ").replace("'", "").split(", ")
        return f"{message}, not {given!r}.{did_you_mean(str(given), choices)}"
    return f"{message}." if kind == "value_error" or isinstance(given, dict) else f"{message}, not {given!r}."
