"""Tells apart the places in a job from which one function is called."""

import sys
from typing import Any

_FRAMES = 16  # enough to get from our own through torch and a library to the job's


def call_site() -> int:
    """The same number whenever the caller is reached through the same calls."""
    frame: Any = sys._getframe(1)
    places: list[tuple[int, int]] = []
    while frame is not None and len(places) < _FRAMES:
        places.append((id(frame.f_code), frame.f_lasti))
        frame = frame.f_back
    return hash(tuple(places))
