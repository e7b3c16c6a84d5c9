"""The base of every config class, and the value types that configs share."""

import os
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)


class Settings(BaseModel):
    """A frozen config section. Keys match in any letter case, and unknown keys are errors."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _fold_key_case(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return {str(key).lower(): value for key, value in values.items()}

    @field_validator("*", mode="wrap")
    @classmethod
    def _true_is_no_number(cls, value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        checked = validate(value)
        if isinstance(value, bool) and not isinstance(checked, bool):
            raise ValueError(f"expected a number, not {str(value).lower()}")
        return checked


class TextFromFile(str):
    """A config value that remembers the folder of the file it was written in."""

    folder: Path


def _anchored(value: str | Path) -> Path:
    folder = value.folder if isinstance(value, TextFromFile) else Path()
    return Path(os.path.normpath((folder / Path(value).expanduser()).absolute()))


def _resolve_path(value: Any) -> Any:
    return _anchored(value) if isinstance(value, str | Path) and value != "" else value


def _resolve_name_or_path(value: Any) -> Any:
    if not isinstance(value, str | Path):
        return value
    path = _anchored(value)
    return str(path if path.exists() or str(value).startswith((".", "/", "~")) else value)


ConfigPath = Annotated[Path, BeforeValidator(_resolve_path)]
"""A path relative to the file that names it, or to the working folder on the command line."""

NameOrPath = Annotated[str, BeforeValidator(_resolve_name_or_path)]
"""A Hugging Face model name, or a path resolved like `ConfigPath`."""

AnyCase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
"""Marks a choice of lower-case words that may be written in any case."""
