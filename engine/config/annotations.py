"""What a config class's annotations say about a key: whether it is a section, a map or text."""

import types
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel


def section_of(annotation: Any) -> type[BaseModel] | None:
    return next((c for c in _choices(annotation) if isinstance(c, type) and issubclass(c, BaseModel)), None)


def map_of(annotation: Any) -> tuple[Any, ...]:
    """The annotations of its keys and its values, if it can be a map."""
    return next((typing.get_args(c) for c in _choices(annotation) if typing.get_origin(c) is dict), ())


def annotation_at(annotation: Any, key: str) -> Any:
    """That of a key inside a section or a map; `Any` if there is no telling."""
    if section := section_of(annotation):
        return section.model_fields[key].annotation if key in section.model_fields else Any
    return (map_of(annotation) or (Any, Any))[1]


def is_schedule(annotation: Any) -> bool:
    """A plain value, or a map from steps to such values."""
    return bool(map_of(annotation)) and len(list(_choices(annotation))) > 1


def is_text(annotation: Any) -> bool:
    return all(choice in (str, Path) for choice in _choices(annotation))


def _choices(annotation: Any) -> Iterator[Any]:
    origin = typing.get_origin(annotation)
    if origin is typing.Annotated:
        yield from _choices(typing.get_args(annotation)[0])
    elif origin in (typing.Union, types.UnionType):
        for member in typing.get_args(annotation):
            yield from _choices(member)
    elif annotation is not type(None):
        yield annotation
