"""The summary's `learning` as heat maps, with a row for each layer and a column for each step that was read."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

_MOST_LABELS = 8
_LEAST_DECADES = 2.0


class Cell(NamedTuple):
    """One layer at one step."""

    text: str
    shade: int | None
    """From 0 to 100."""


class HeatMap(NamedTuple):
    """One quantity, with a row of cells for each layer."""

    title: str
    scale: str
    rows: list[list[Cell]]


def heat_maps(learning: Mapping[str, Any]) -> list[HeatMap]:
    return [
        _logarithmic("Norm of the gradient", learning["gradients"]),
        _logarithmic("Update, as a share of the weights", learning["updates"], ends=(1e-6, 1.0)),
        _logarithmic("Norm of the weights", learning["weights"]),
        HeatMap("Gradients that are zero", "0% to 100%", _cells(learning["zeros"], "{:.0%}", float)),
    ]


def step_labels(steps: list[int]) -> list[str]:
    """A label for each column. Some are blank, where all would not fit."""
    every = math.ceil(len(steps) / _MOST_LABELS)
    return [f"{step:,}" if index % every == 0 else "" for index, step in enumerate(steps)]


def _logarithmic(
    title: str,
    rows: list[list[Any]],
    ends: tuple[float, float] | None = None,
) -> HeatMap:
    positive = [figure for row in rows for figure in row if figure] or [1.0]
    high = ends[1] if ends else max(positive)
    low = ends[0] if ends else min(*positive, high / 10**_LEAST_DECADES)

    def share(figure: float) -> float:
        return math.log(max(figure, low) / low) / math.log(high / low)

    return HeatMap(title, f"{low:.2g} to {high:.2g}, logarithmic", _cells(rows, "{:.2g}", share))


def _cells(rows: list[list[Any]], form: str, share: Callable[[float], float]) -> list[list[Cell]]:
    def cell(figure: float | None) -> Cell:
        if figure is None:
            return Cell("", None)
        return Cell(form.format(figure), round(100 * min(share(figure), 1)))

    return [[cell(figure) for figure in row] for row in rows]
