"""Reads caption tables as spreadsheets and scripts save them: any separator, with or without a header."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from metaloom.datasets.captions.caption import CaptionError, parse_cell
from metaloom.datasets.captions.keys import KeyParts
from metaloom.datasets.captions.records import (
    CaptionFile,
    CaptionOptions,
    Entry,
    Fields,
    key_text,
    plain_name,
)
from metaloom.errors import InputError

_SEPARATORS = "\t,;|"
_SAMPLE_CHARACTERS = 2**18
HEADER_SEARCH_ROWS = 20
_MAX_CELL_CHARACTERS = 2**26
_CAPTION_NUMBER = re.compile(r"#\d+$")  # Flickr's name.jpg#0


class Row(NamedTuple):
    line: int
    cells: list[str]
    """Stripped, and without empty ones at the end."""


def read_table_captions(text: str, name: str, columns: CaptionOptions) -> CaptionFile:
    separator, header = _layout(text, columns)
    rows = read_rows(text, separator, name)
    if header is None and (columns.key_column or columns.caption_column or _usual_width(rows) != 2):
        raise InputError(_no_header(rows, name, columns))
    if header is None and _holds_file_names(rows, 1) and not _holds_file_names(rows, 0):
        rows = [Row(row.line, row.cells[::-1]) for row in rows]
    entries = []
    fields = Fields(header.cells, columns) if header else None
    for row in rows:
        try:
            if header and fields:
                is_data = row.line > header.line and row.cells != header.cells  # joined files repeat it
                entries += _named_entries(row, header.cells, fields, separator) if is_data else []
            else:
                entries += _bare_entries(row, separator)
        except CaptionError as error:
            raise InputError(f"{name}, line {row.line}: {error}.") from error
    if _are_numbered(entries):
        entries = [entry._replace(key=_CAPTION_NUMBER.sub("", entry.key)) for entry in entries]
    return CaptionFile(name, entries)


def read_rows(text: str, separator: str, name: str) -> list[Row]:
    """The rows that are not empty."""
    try:
        rows = list(_quoted_rows(text, separator, strict=True))
    except _QuoteError as error:
        if separator == "\t":
            return _unquoted_rows(text)
        raise InputError(
            f"{name}, line {error.args[0]}: a quote is opened but not closed properly. Inside a quoted "
            'caption, write each " twice.'
        ) from error
    # Scripts write TSV without quoting. A caption that opens with a quote then swallows the rows after it.
    if separator == "\t" and any("\t" in cell and "\n" in cell for row in rows for cell in row.cells):
        return _unquoted_rows(text)
    return rows


def first_rows(text: str) -> dict[str, list[Row]]:
    """The top of the table as each separator would part it."""
    top = text[:_SAMPLE_CHARACTERS]
    return {mark: list(itertools.islice(_quoted_rows(top, mark, strict=False), 200)) for mark in _SEPARATORS}


class _QuoteError(Exception):
    """Holds the line."""


def _quoted_rows(text: str, separator: str, strict: bool) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL_CHARACTERS))
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for cells in reader:
            if trimmed := _trimmed(cells):
                yield Row(line, trimmed)
            line = reader.line_num + 1
    except csv.Error as error:
        raise _QuoteError(line) from error


def _unquoted_rows(text: str) -> list[Row]:
    rows = (Row(number, _trimmed(line.split("\t"))) for number, line in enumerate(text.split("\n"), 1))
    return [row for row in rows if row.cells]


def _trimmed(cells: list[str]) -> list[str]:
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _layout(text: str, columns: CaptionOptions) -> tuple[str, Row | None]:
    """The separator, and the header if a row near the top names a key and a caption."""
    samples = first_rows(text)
    headers = [
        (row, separator)
        for separator, rows in samples.items()
        for row in rows[:HEADER_SEARCH_ROWS]
        if Fields(row.cells, columns).are_known
    ]
    if headers:
        header, separator = min(headers, key=lambda found: found[0].line)
        return separator, header

    def fit(separator: str) -> tuple[bool, int]:
        """A separator parts most rows, and leaves shorter keys than a comma inside the captions does."""
        parted = [row.cells[0] for row in samples[separator] if len(row.cells) > 1]
        return 2 * len(parted) > len(samples[separator]), -sum(map(len, parted)) // max(1, len(parted))

    best = max(_SEPARATORS, key=fit)
    return ("\t" if fit("\t")[0] else best), None


def _usual_width(rows: list[Row]) -> int:
    widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
    return max(widths, key=lambda width: (widths[width], -width), default=1)


def _are_numbered(entries: list[Entry]) -> bool:
    """True of `name.jpg#0`, but not of media that are themselves called `take#1`."""
    numbered = (entry.key for entry in entries[:200] if _CAPTION_NUMBER.search(entry.key))
    return any(KeyParts.of(_CAPTION_NUMBER.sub("", key)).extension for key in numbered)


def _holds_file_names(rows: list[Row], column: int) -> bool:
    cells = [_CAPTION_NUMBER.sub("", row.cells[column]) for row in rows[:200] if len(row.cells) == 2]
    return all(KeyParts.of(cell).extension for cell in cells[1:] or cells)


def _no_header(rows: list[Row], name: str, columns: CaptionOptions) -> str:
    width = _usual_width(rows)
    if width < 2:
        return f"{name} has no columns. Part each key from its caption by a tab, ',', ';' or '|'."
    first = next(row for row in rows if len(row.cells) >= width)
    return f"{name}, line {first.line}: {Fields(first.cells, columns).unknown()}. The table needs a header."


def _named_entries(row: Row, header: list[str], fields: Fields, separator: str) -> list[Entry]:
    if len(row.cells) > len(header):
        raise CaptionError(_too_many_cells(row, len(header), separator))
    record = dict(itertools.zip_longest(header, row.cells, fillvalue=""))
    used = {plain_name(name) for name in (fields.key or "", *fields.captions)}
    if len(set(header)) < len(header) and sum(plain_name(name) in used for name in header) > len(used):
        raise CaptionError(
            "the header has two key or caption columns of one name. Number them: caption1, caption2"
        )
    entries = fields.entries(record)
    if len(entries) == 1 and entries[0].caption.text.startswith(('["', "[{", '{"')):
        return [entries[0]._replace(caption=caption) for caption in parse_cell(entries[0].caption.text)]
    return entries


def _bare_entries(row: Row, separator: str) -> list[Entry]:
    if len(row.cells) > 2:
        raise CaptionError(_too_many_cells(row, 2, separator))
    if len(row.cells) == 1:  # a title, or a key without a caption
        return []
    return [Entry(key_text(row.cells[0]), caption) for caption in parse_cell(row.cells[1])]


def _too_many_cells(row: Row, expected: int, separator: str) -> str:
    return f"{len(row.cells)} cells instead of {expected}. Put a caption with {separator!r} in double quotes"
