"""Lays out paragraphs and tables in a terminal's 80 columns."""

import textwrap
from collections.abc import Iterator, Sequence
from itertools import zip_longest

from fkat_core._text.messages import printable

WIDTH = 80
MAX_LISTED = 8
_LINES_OF_A_CELL = 3
_NARROWEST_COLUMN = 20


def wrapped(text: str, label: str = "", limit: int = 6) -> Iterator[str]:
    """The text in at most `limit` lines, indented behind its label. The limit is at least 3."""
    prefix = f"  {label:<7}" if label else ""
    lines = []
    for paragraph in printable(text[:2000]).splitlines():
        lines += textwrap.wrap(paragraph, WIDTH - len(prefix), break_on_hyphens=False)
    if len(lines) > limit:
        lines = [*lines[: limit - 2], "...", lines[-1]]
    for line in lines:
        yield prefix + line
        prefix = " " * len(prefix)


def listed(texts: Sequence[str], label: str, limit: int = 6) -> Iterator[str]:
    """Several texts, one below the other, behind one label."""
    for index, text in enumerate(texts):
        yield from wrapped(text, label if index == 0 else " ", limit)


def table(title: str, columns: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    yield from wrapped(title, limit=3)
    shown = [_cells(row) for row in (columns, *rows[:MAX_LISTED]) if row]
    widths = [max(map(len, column)) for column in zip_longest(*shown, fillvalue="")]
    for row in shown:
        yield from _table_row(row, widths)
    if len(rows) > MAX_LISTED:
        yield f"  and {len(rows) - MAX_LISTED:,} more"


def _cells(row: Sequence[str]) -> list[str]:
    """Each cell as one line, of no more than could be shown."""
    shortened = (printable(cell[: _LINES_OF_A_CELL * WIDTH]) for cell in row)
    return [" ".join(cell.split()) for cell in shortened]


def _table_row(row: list[str], widths: list[int]) -> list[str]:
    """The lines for a row. The last cell, often a line of code, is wrapped if its column is wide enough, or cut."""
    *first_cells, last_cell = row
    padded = [cell.ljust(width) for cell, width in zip(first_cells, widths, strict=False)]
    start = "".join(f"  {cell}" for cell in padded) + "  "
    line = (start + last_cell).rstrip()
    if len(line) <= WIDTH:
        return [line]
    if len(start) > WIDTH - _NARROWEST_COLUMN:
        return [f"{line[: WIDTH - 3]}..."]
    return textwrap.wrap(
        last_cell,
        WIDTH,
        initial_indent=start,
        subsequent_indent=" " * len(start),
        break_on_hyphens=False,
        max_lines=_LINES_OF_A_CELL,
        placeholder="...",
    )
