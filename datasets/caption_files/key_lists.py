"""Reads a list of keys: one per line, a column of a table, or a JSON list."""

import json
from pathlib import Path

from metaloom.datasets.caption_files.caption_file import Columns
from metaloom.datasets.caption_files.records import Fields, key_text
from metaloom.datasets.caption_files.tables import read_rows
from metaloom.datasets.errors import InputError
from metaloom.datasets.text_files import read_text


def read_key_list(path: Path) -> list[str]:
    text = read_text(path)
    keys = (
        _json_keys(text, path)
        if text.lstrip().startswith("[") and path.suffix != ".txt"
        else _table_keys(text, path)
    )
    if not keys:
        raise InputError(f"{path} lists no keys. Write one per line.")
    return list(dict.fromkeys(keys))


def _json_keys(text: str, path: Path) -> list[str]:
    try:
        return [key_text(value) for value in json.loads(text)]
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a JSON list of keys ({error}).") from error


def _table_keys(text: str, path: Path) -> list[str]:
    lines = [line for line in text.split("\n")[:200] if line.strip()]
    # A file name may hold a comma, so a separator counts only when nearly every line has it.
    separator = next((mark for mark in ",;|" if sum(mark in line for line in lines) > 0.9 * len(lines)), "\t")
    rows = read_rows(text, "\t" if "\t" in text else separator, str(path))
    column = 0
    for place, row in enumerate(rows[:5]):
        if header := Fields(row.cells, Columns()).key:
            column, rows = row.cells.index(header), rows[place + 1 :]
            break
    return [row.cells[column] for row in rows if len(row.cells) > column and row.cells[column]]
