"""Finds pyplot's open figures. pyplot keeps each until it is closed, out of reach of the job's variables."""

import sys
from typing import Any

from fkat_doctor._memory.facts import Line
from fkat_doctor._memory.looking.own_code import OwnCode

_BYTES_A_PIXEL = 4
_OPENS = r"\b(figure|subplots|subplot_mosaic)\("
_CLOSES = r"\b(plt|pyplot)\.close\("


def open_figures() -> list[Any]:
    """pyplot's open figures, with the one that was last active at the end."""
    helpers = sys.modules.get("matplotlib._pylab_helpers")
    registry = getattr(helpers, "Gcf", None)
    return [manager.canvas.figure for manager in list(registry.figs.values())] if registry else []


def bytes_in_figure(figure: Any) -> float:
    """The bytes of a figure's canvas, once drawn, and of its images. Its lines and texts are left out."""
    images = []
    for axes in figure.axes:
        images += [image.get_array() for image in axes.images]
    canvas = _BYTES_A_PIXEL * figure.bbox.width * figure.bbox.height
    return float(canvas + sum(image.nbytes for image in images if image is not None))


def line_that_opens_figures(code: OwnCode) -> Line | None:
    line = code.likeliest_match(_OPENS, undone_by=_CLOSES)
    return Line.of(line) if line else None
