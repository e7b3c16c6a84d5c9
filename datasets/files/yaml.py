"""Reads yaml into plain values, remembering the line of each key.

PyYAML parses; the values are built here, because its own loaders read `1e-4` as text, `007` as 7 and `no` as
false, let a repeated key win silently, and expand aliases without limit.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from metaloom.datasets.files.text import read_text
from metaloom.errors import InputError

MAX_BYTES = 8 * 2**20
MAX_DEPTH = 32
MAX_VALUES = 200_000  # after aliases are expanded

KeyPath = tuple[str | int, ...]

_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]{0,30}|[1-9][0-9]{0,2}(_[0-9]{3}){1,9})")
_FLOAT = re.compile(r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)")
_NOT_FINITE = re.compile(r"[-+]?\.inf|\.nan", re.IGNORECASE)
_TEXT_TAG = "tag:yaml.org,2002:str"
_PLAIN_TAGS = {None, "!", *(f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "map", "seq"))}
_PARSER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


@dataclass(frozen=True)
class YamlDocument:
    data: Any
    """Dicts with text keys, lists and scalars; None for an empty file."""
    lines: dict[KeyPath, int]
    """The line, counted from 1, of each key and list item."""


def read_yaml(path: Path) -> YamlDocument:
    # Yaml pasted from a web page has no-break spaces, which look like indentation but are not.
    return _parse(read_text(path, MAX_BYTES).replace("\xa0", " "), str(path))


def parse_yaml_value(text: str) -> Any:
    """One value typed on the command line, such as `1e-4` or `[mlm, vtm]`."""
    return _parse(text, f"the value {text!r}").data


def _parse(text: str, source: str) -> YamlDocument:
    try:
        return _Builder(yaml.parse(text, _PARSER), source).document()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        culprit = "".join(text.split("\n")[line - 1 : line])
        fix = "Check the indentation, quotes and brackets up to here."
        if "\t" in culprit:
            fix = "Use spaces, not tabs."
        elif "depth" in str(error.problem):  # recent parsers have a limit of their own, far past ours
            fix = f"The nesting is deeper than the limit of {MAX_DEPTH} levels."
        elif "\\" in culprit:
            fix = "Write paths with / or in single quotes."
        raise InputError(f"{source}, line {line}: not valid yaml ({error.problem}). {fix}") from error
    except (yaml.YAMLError, UnicodeError) as error:
        raise InputError(f"{source} holds a control character, which yaml forbids. Remove it.") from error


def _scalar(event: yaml.ScalarEvent) -> Any:
    text = event.value
    if event.style or event.tag == _TEXT_TAG:
        return text
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _INTEGER.fullmatch(text):
        return int(text)
    if _FLOAT.fullmatch(text):
        return float(text)
    return float(text.replace(".", "")) if _NOT_FINITE.fullmatch(text) else text


class _Builder:
    """Turns parser events into values."""

    def __init__(self, events: Iterator[Any], source: str) -> None:
        self._events = events
        self._source = source
        self._anchors: dict[str, Any] = {}
        self._lines: dict[KeyPath, int] = {}
        self._value_count = 0

    def document(self) -> YamlDocument:
        data = None
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                value = self._value(event, ())
                if data is not None and value is not None:
                    raise self._error(event, "a second document starts here. Keep one per file.")
                data = data if value is None else value
        return YamlDocument(data, self._lines)

    def _value(self, event: Any, path: KeyPath) -> Any:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._error(event, f"*{event.anchor} has no &{event.anchor} that ends before it.")
            return self._copy(self._anchors[event.anchor], event, path)
        self._admit(event, path)
        if event.tag not in _PLAIN_TAGS:
            raise self._error(event, f"the tag {event.tag} is not supported. Write a plain value.")
        if isinstance(event, yaml.ScalarEvent):
            value = _scalar(event)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._value(item, (*path, index)) for index, item in enumerate(self._children())]
        else:
            value = self._mapping(path)
        if event.anchor:
            self._anchors[event.anchor] = value
        return value

    def _children(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _mapping(self, path: KeyPath) -> dict[str, Any]:
        own: dict[str, Any] = {}
        for event in self._children():
            if not isinstance(event, yaml.ScalarEvent):
                raise self._error(event, "a key must be a plain name.")
            key_path = (*path, event.value)
            if event.value in own:
                first = self._lines[key_path]
                raise self._error(event, f"'{event.value}' is already set on line {first}. Keep one of them.")
            self._lines[key_path] = _line(event)
            own[event.value] = self._value(next(self._events), key_path)
        bases = own.pop("<<", [])
        for base in bases if isinstance(bases, list) else [bases]:
            merge_line = self._lines[(*path, "<<")]
            if not isinstance(base, dict):
                raise InputError(f"{self._source}, line {merge_line}: '<<' takes a mapping, such as *name.")
            for key in base:
                self._lines.setdefault((*path, key), merge_line)
            own = base | own
        return own

    def _copy(self, value: Any, alias: Any, path: KeyPath) -> Any:
        """Aliases become copies, so that overriding one place leaves the others alone."""
        self._admit(alias, path)
        if isinstance(value, dict):
            return {key: self._copy(item, alias, (*path, key)) for key, item in value.items()}
        if isinstance(value, list):
            return [self._copy(item, alias, (*path, index)) for index, item in enumerate(value)]
        return value

    def _admit(self, event: Any, path: KeyPath) -> None:
        self._value_count += 1
        if len(path) > MAX_DEPTH:
            raise self._error(event, f"nesting is deeper than the limit of {MAX_DEPTH} levels.")
        if self._value_count > MAX_VALUES:
            raise self._error(event, f"over the limit of {MAX_VALUES:,} values, counting aliases in full.")
        self._lines.setdefault(path, _line(event))

    def _error(self, event: Any, problem: str) -> InputError:
        return InputError(f"{self._source}, line {_line(event)}: {problem}")


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1
