"""Wraps and cuts text for a terminal of 80 columns, and makes a user's text safe to print."""

import textwrap
from collections.abc import Iterator

from fkat_core import printable

WIDTH = 80

Line = tuple[str, str]
"""A line's text, and its style for rich."""


def wrapped(text: str, first: str = "", style: str = "", most: int = 4) -> Iterator[Line]:
    """The text, wrapped into at most `most` lines. `first` is a label, which stands before the first of them."""
    lines = textwrap.wrap(
        printable(" ".join(str(text).split())),
        WIDTH,
        initial_indent=first,
        subsequent_indent=" " * len(first),
        max_lines=most,
        placeholder=" ...",
        break_on_hyphens=False,
    )
    for line in lines:
        yield line, style


def cut(text: str, width: int) -> str:
    text = printable(text).replace("\n", " ")
    return text if len(text) <= width else f"{text[: width - 3]}..."
