"""Tables, progress bars and warnings for the terminal."""

import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from metaloom.errors import printable


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> Iterator[str]:
    """Columns of numbers are aligned right, and others left."""
    cells = [[printable(str(cell)) for cell in row] for row in (header, *rows)]
    columns = list(zip(*cells, strict=True))
    widths = [max(map(len, column)) for column in columns]
    numeric = [all(cell.lstrip("-~")[:1] in "0123456789" for cell in column[1:]) for column in columns]
    for row in cells:
        aligned = (
            c.rjust(w) if right else c.ljust(w) for c, w, right in zip(row, widths, numeric, strict=True)
        )
        yield "  ".join(aligned).rstrip()


_T = TypeVar("_T")
_PLAIN_LINE_SECONDS = 10
_LISTED = 10


def say(line: str) -> None:
    print(printable(line), file=sys.stderr)


def warn(what: str, items: Sequence[str], full_list: str = "") -> None:
    """A count, and the first few items."""
    if items:
        say(f"warning: {what}: {len(items):,}")
        for item in items[:_LISTED]:
            say(f"  {item}")
        if len(items) > _LISTED:
            say(f"  and {len(items) - _LISTED:,} more{f', listed in {full_list}' if full_list else ''}")


def with_progress(items: Iterable[_T], what: str, total: int, done: int = 0) -> Iterator[_T]:
    """A bar on a terminal, and a plain line now and then elsewhere."""
    if sys.stderr.isatty():
        from rich import progress
        from rich.console import Console

        columns = (*progress.Progress.get_default_columns(), progress.MofNCompleteColumn())
        with progress.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task(what, total=total, completed=done)
            for item in items:
                yield item
                bar.advance(task)
        return
    last_line = time.monotonic()
    for count, item in enumerate(items, done + 1):
        yield item
        if time.monotonic() - last_line > _PLAIN_LINE_SECONDS:
            say(f"{what}: {count:,} of {total:,}")
            last_line = time.monotonic()


def flags_of(**values: object) -> list[str]:
    """The flags of those that were given."""
    return [f"--{name.replace('_', '-')}" for name, value in values.items() if value is not None]
