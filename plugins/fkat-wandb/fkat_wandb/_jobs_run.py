"""A W&B run that the job owns. It is written to while the job has it open, and never opened again.

Opening it again would drop its axes and summary values, and in older versions overwrite its config and history.
"""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from fkat_core.toolkit import wrap
from fkat_wandb._writer import Writer

_PATIENCE = 5.0
# `finish`, the end of a `with` block and `reinit` all come to the first. `wandb.teardown` comes to the second.
_ENDINGS = ("wandb.sdk.wandb_run", "Run", "_finish"), ("wandb.sdk.wandb_setup", "_WandbSetup", "_teardown")


class JobsRun:
    def __init__(self, wandb_run: Any, own_rows: bool) -> None:
        self.wandb_run = wandb_run
        self.writer = Writer(wandb_run, own_rows)
        self.is_ending = False
        self._is_released = False
        self._rounds = threading.Semaphore(0)

    @property
    def is_open(self) -> bool:
        return not (self._is_released or has_ended(self.wandb_run))

    def wait_for_delivery(self) -> None:
        """On the thread that is about to end the run. Nothing is written to it afterwards."""
        self.is_ending, give_up_at = True, time.monotonic() + _PATIENCE
        for _ in range(2):  # the first round may have begun before this call
            self._rounds.acquire(timeout=max(give_up_at - time.monotonic(), 0))
        self._is_released, self.is_ending = True, False

    def note_round(self) -> None:
        """On the sink's thread, which has just delivered all that it had found."""
        self._rounds.release()


def call_before_ending(function: Callable[[Any], None]) -> contextlib.ExitStack | None:
    """Calls it with a run that is about to end, or with W&B's library if all are. None until wandb is imported.

    The classes are patched, as a short run may open and end before the sink has looked for it.
    """
    found = [(getattr(sys.modules.get(module), owner, None), name) for module, owner, name in _ENDINGS]
    if not all(hasattr(owner, name) for owner, name in found):
        return None
    pid, patches = os.getpid(), contextlib.ExitStack()

    def before(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if args and os.getpid() == pid:
            with contextlib.suppress(AttributeError, TypeError):  # another version's run must still end
                function(args[0])

    for owner, name in found:
        patches.enter_context(wrap(owner, name, before))
    return patches


def has_ended(wandb_run: Any) -> bool:
    connection = getattr(getattr(wandb_run, "_wl", None), "_connection", None)
    return bool(getattr(wandb_run, "_is_finished", False) or getattr(connection, "_torn_down", False))
