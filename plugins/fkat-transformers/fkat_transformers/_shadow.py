"""Replaces an attribute of one object for a while."""

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def shadowed(owner: Any, name: str, value: object) -> Iterator[None]:
    had_its_own, before = name in vars(owner), getattr(owner, name, None)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if had_its_own:
            setattr(owner, name, before)
        else:
            delattr(owner, name)
