"""Describes a batch and its samples, and finds the learning rate and the line that makes the optimizer."""

import sys
import types
from collections.abc import Sequence

from fkat_core import Bridge, Frame, user_frame
from fkat_numerics._records import Batch, Line
from fkat_torch import models
from fkat_torch.loading import Fetch
from fkat_torch.objects import attributes
from fkat_torch.oddities import Oddity
from fkat_torch.samples import Feed
from fkat_torch.variables import lines_that_fill, variables_of

_TELLING = ("huge", "NaN", "inf", "-inf")  # what can make a loss jump, as a row of zeros cannot


def with_samples(oddities: Sequence[Oddity], fetch: Fetch | None) -> tuple[Oddity, ...]:
    """The oddities, each with the samples that its rows came from, where those are known."""
    named = []
    for oddity in oddities:
        samples = None
        if fetch is not None and oddity.rows.marked < oddity.rows.height:
            samples = fetch.name_rows(oddity.rows)
        if samples:
            oddity = oddity._replace(text=f"{oddity.text}, from {samples}")
        named.append(oddity)
    return tuple(named)


def describe_batch(oddities: Sequence[Oddity], fetch: Fetch | None, feed: Feed) -> Batch:
    telling = [oddity.text for oddity in oddities if oddity.kind in _TELLING]
    if fetch is None:
        return Batch(unusual=telling)
    shapes = [difference.sentence for difference in feed.differences(fetch)]
    usual = fetch.source.usual
    return Batch(
        samples=fetch.samples,
        has_indices=bool(fetch.samples),
        unusual=telling,
        shapes=shapes,
        is_short=usual is not None and fetch.layout is not None and usual.is_short(fetch.layout),
        line=Line.of(fetch.source.line),
    )


def learning_rate(bridge: Bridge) -> float | None:
    rates = []
    for optimizer in bridge.optimizers:
        for group in models.param_groups(optimizer):
            if type(group.get("lr")) in (float, int):
                rates.append(float(group["lr"]))
    return max(rates, default=None)


def optimizer_line(bridge: Bridge) -> Line | None:
    """The line that makes the optimizer, or the settings from which a trainer does. Else the line that is running."""
    for base in type(bridge.model).__mro__:
        method = vars(base).get("configure_optimizers")
        if type(method) is types.FunctionType:
            return Line.of(_line_with_the_rate(method.__code__))
    settings = attributes(bridge.trainer).get("args")
    wanted = {id(value) for value in (*bridge.optimizers, settings) if value is not None}
    running = None
    made = None
    frame: types.FrameType | None = sys._getframe()
    while frame is not None:
        place = Frame(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)
        if user_frame([place]):
            running = running or place
            lines = lines_that_fill(frame.f_code, frame.f_lineno)
            for name, value in variables_of(frame).items():
                if id(value) in wanted and name in lines:
                    made = place._replace(line=lines[name])
        frame = frame.f_back
    return Line.of(made or running)


def _line_with_the_rate(code: types.CodeType) -> Frame:
    numbers = sorted({line for _, _, line in code.co_lines() if line})
    lines = [Frame(code.co_filename, number, code.co_name) for number in numbers]
    return next((line for line in lines if "lr" in line.source), lines[0])
