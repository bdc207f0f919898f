"""Our calls, joined to methods of Lightning's own.

Lightning has no hook for fetching a batch, and spends eleven Python calls on each hook that it does have.
"""

import contextlib
from collections.abc import Callable
from typing import Any

from fkat_core import Driver
from fkat_core.toolkit import patch
from fkat_lightning._logged import Logged


class Join:
    """Our call, then Lightning's. It is pickled as Lightning's alone."""

    def __init__(self, ours: Callable[..., object] | None, theirs: Callable[..., object] | None = None) -> None:
        self.ours: Any = ours
        self.theirs: Any = theirs
        self.has_happened = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.has_happened = True
        if self.ours:
            self.ours()
        try:
            return self.theirs(*args, **kwargs)
        except BaseException as error:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next  # leave this frame out
            raise

    def __reduce__(self) -> tuple[Any, ...]:
        return Join, (None, self.theirs)

    def onto(self, owner: Any, name: str) -> contextlib.ExitStack:
        """Until the result is closed. Lightning may keep the method for longer."""
        self.theirs = getattr(owner, name)
        undo = patch(owner, name, self)
        undo.callback(setattr, self, "ours", None)
        return undo


class BatchReady(Join):
    def __init__(self, driver: Driver, logged: Logged) -> None:
        super().__init__(driver.batch_arrived)
        self._driver, self._logged = driver, logged

    def __call__(self) -> None:
        if self.ours:
            if getattr(self._logged.connector, "_callback_metrics", None):
                self._logged.pass_on(self._driver, is_routine=not self._driver.between_epochs)
            self.ours()
        self.theirs()
