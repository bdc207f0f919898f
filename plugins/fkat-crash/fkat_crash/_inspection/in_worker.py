"""Reads the clues in an error's frames inside a DataLoader worker, as torch sends on only the error's text."""

import contextlib
import sys
from typing import Any

from fkat_core.toolkit import wrap

ATTRIBUTE = "_fkat_clues"
"""The attribute of torch's `ExceptionWrapper` that takes the clues to the training process."""


def explain_errors(_: object) -> None:
    """Have the errors of this DataLoader worker carry their clues. Call it as the worker starts."""
    with contextlib.suppress(Exception):
        wrap(sys.modules["torch._utils"].ExceptionWrapper, "__init__", after=_attach_clues)


def _attach_clues(args: tuple[Any, ...], _: object) -> None:
    with contextlib.suppress(Exception):
        from fkat_crash._inspection.loading import clues_from_loading

        error = sys.exception()
        if error is not None:
            setattr(args[0], ATTRIBUTE, clues_from_loading(error))
