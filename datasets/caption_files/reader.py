"""Reads any caption file, telling its form from its content."""

import re
from collections.abc import Sequence
from pathlib import Path

from metaloom.datasets.caption_files.caption_file import CaptionFile, Columns
from metaloom.datasets.captions.json_shapes import read_json_captions
from metaloom.datasets.captions.tables import read_table_captions
from metaloom.datasets.files.text import read_text
from metaloom.errors import InputError

# Comments and code fences are not JSON, but what follows them should be reported as JSON, not as a table.
_JSON_START = re.compile(r"""\s*(?:(?://|#|```).*\n\s*){0,20}(\{\s*["'}]|\[\s*[{\["\]])""")


def read_caption_files(paths: Sequence[Path], columns: Columns) -> CaptionFile:
    """The captions of all the files, in order."""
    files = [_read(path, columns) for path in paths]
    return CaptionFile(
        ", ".join(file.name for file in files),
        [entry for file in files for entry in file.entries],
        {key: names for file in files for key, names in file.aliases.items()},
    )


def _read(path: Path, columns: Columns) -> CaptionFile:
    text = read_text(path)
    read = read_json_captions if _JSON_START.match(text) else read_table_captions
    file = read(text, str(path), columns) if text.strip() else None
    if not file or not file.entries:
        chosen = f" under '{columns.caption}'" if columns.caption else ""
        raise InputError(f"{path} holds no captions{chosen}.")
    return file
