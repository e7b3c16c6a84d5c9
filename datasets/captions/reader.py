"""Reads any caption file or list of keys, telling its form from its content."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from metaloom.datasets.captions.json_shapes import read_json_captions
from metaloom.datasets.captions.records import CaptionFile, CaptionOptions, Fields, key_text
from metaloom.datasets.captions.tables import HEADER_SEARCH_ROWS, first_rows, read_rows, read_table_captions
from metaloom.datasets.files.text import read_text
from metaloom.errors import InputError

# Comments and code fences are not JSON, but what follows them should be reported as JSON, not as a table.
_JSON_START = re.compile(r"""\s*(?:(?://|#|```).*\n\s*){0,20}(\{\s*["'}]|\[\s*[{\["\]])""")


def read_caption_files(paths: Sequence[Path], columns: CaptionOptions) -> CaptionFile:
    """The captions of all the files, in order."""
    files = [_read(path, columns) for path in paths]
    return CaptionFile(
        ", ".join(file.name for file in files),
        [entry for file in files for entry in file.entries],
        {key: names for file in files for key, names in file.aliases.items()},
    )


def _read(path: Path, columns: CaptionOptions) -> CaptionFile:
    text = read_text(path, encoding=columns.encoding)
    read = read_json_captions if _JSON_START.match(text) else read_table_captions
    file = read(text, str(path), columns) if text.strip() else None
    if not file or not file.entries:
        chosen = f" under '{columns.caption_column}'" if columns.caption_column else ""
        raise InputError(f"{path} holds no captions{chosen}.")
    return file


def read_key_list(path: Path, encoding: str | None = None) -> list[str]:
    text = read_text(path, encoding=encoding)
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
    samples = first_rows(text)
    for separator, rows in samples.items():
        for header in rows[:HEADER_SEARCH_ROWS]:
            name = Fields(header.cells, CaptionOptions()).key
            # Alone on a later line, a word such as "video" is more likely a key than a header.
            if name and (len(header.cells) > 1 or (header is rows[0] and _is_one_cell(header.cells[0]))):
                column = header.cells.index(name)
                below = (row.cells for row in read_rows(text, separator, str(path)) if row.line > header.line)
                return [cells[column] for cells in below if len(cells) > column and cells[column]]
    # A file name may hold a comma, so without a header a separator counts only when every row has it.
    separator = next(
        (mark for mark, rows in samples.items() if all(len(row.cells) > 1 for row in rows)), "\t"
    )
    return [row.cells[0] for row in read_rows(text, separator, str(path)) if row.cells[0]]


def _is_one_cell(text: str) -> bool:
    """False of ",image" read with the wrong separator."""
    return not any(mark in text for mark in ",;|")
