"""Plain aligned tables for the terminal."""

from collections.abc import Iterator, Sequence

from metaloom.errors import printable


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> Iterator[str]:
    """Columns of numbers are aligned right, and others left."""
    cells = [[printable(str(cell)) for cell in row] for row in (header, *rows)]
    columns = list(zip(*cells, strict=True))
    widths = [max(map(len, column)) for column in columns]
    numeric = [all(cell.lstrip("-")[:1] in "0123456789" for cell in column[1:]) for column in columns]
    for row in cells:
        aligned = (
            c.rjust(w) if right else c.ljust(w) for c, w, right in zip(row, widths, numeric, strict=True)
        )
        yield "  ".join(aligned).rstrip()
