"""Counts the time in a call as the phase `wait`, unseen by torch.compile."""

import contextlib
from collections.abc import Callable
from threading import get_ident
from typing import Any

from torch.compiler import is_compiling

from fkat_core import Driver, Phase
from fkat_core.toolkit import never_compiled
from fkat_torch.backward import in_backward
from fkat_torch.patching import Args, Kwargs, has_raised, wrap

Function = Callable[..., Any]


class Marks:
    """Switches the driver to the phase `wait` for the length of a call. Closing `undo` removes every patch."""

    def __init__(self, driver: Driver) -> None:
        self.undo = contextlib.ExitStack()
        self._driver = driver
        self._thread = get_ident()

    @never_compiled
    def begin(self, is_in_backward: bool = False) -> Phase | None:
        """Begin a wait. Returns the phase to go back to, or None if this call is not to count as one."""
        driver = self._driver
        # While backward runs on a device's thread, the training thread stands still.
        if is_in_backward or get_ident() == self._thread or in_backward():
            before = driver.phase
            if before not in ("wait", "checkpoint", "fkat"):
                driver.mark("wait")
                return before
        return None

    @never_compiled
    def end(self, before: Phase, outcome: object = None) -> None:
        if not has_raised(outcome):  # the report of an error names the phase that it came from
            self._driver.mark(before)

    def count_as_wait(
        self,
        owner: Any,
        name: str,
        when: Callable[..., bool],
        in_subclasses: bool = True,
    ) -> None:
        """Wrap a function or method. `when` gets the arguments of each call, and says whether it is a wait."""

        def begin(args: Args, kwargs: Kwargs) -> Phase | None:
            return self.begin() if when(*args, **kwargs) else None

        if hasattr(owner, name):
            patch = wrap(owner, name, begin, self.end, in_subclasses=in_subclasses)
            self.undo.enter_context(patch)

    def as_wait(self, kernel: Function, when: Callable[..., bool]) -> Function:
        """Like `count_as_wait`, but for an operator's kernel, which has to be registered and not wrapped."""

        @never_compiled
        def waiting(*args: Any) -> Any:
            before = self.begin() if not is_compiling() and when(*args) else None
            result = kernel(*args)
            if before:
                self.end(before)
            return result

        return waiting
