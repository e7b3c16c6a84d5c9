"""Reads a config: its file, the files that one extends, then `dotted.key=value` overrides."""

import contextlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from metaloom.datasets.files.yaml import parse_yaml_value, read_yaml
from metaloom.engine.config.settings import TextFromFile
from metaloom.errors import InputError

KeyPath = tuple[str, ...]

_RIVALS = {"steps": "epochs", "epochs": "steps"}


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
        for key, rival in _RIVALS.items():
            if values.get(spelling(key, values)) is not None:
                self.values.pop(spelling(rival, self.values), None)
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
