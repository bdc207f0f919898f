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
_ENDINGS = (
    ("wandb.sdk.wandb_run", "Run", "_finish"),
    ("wandb.sdk.wandb_setup", "_WandbSetup", "_teardown"),
)


class JobsRun:
    """One of the job's runs, whose end can be put off until the sink has delivered to it."""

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
        """Wait up to five seconds for the sink to deliver. Nothing is written to the run afterwards.

        It is called on the thread that is about to end the run.
        """
        self.is_ending = True
        give_up_at = time.monotonic() + _PATIENCE
        for _ in range(2):  # the first round may have begun before this call
            self._rounds.acquire(timeout=max(give_up_at - time.monotonic(), 0))
        self._is_released = True
        self.is_ending = False

    def note_round(self) -> None:
        """Called on the sink's thread, when it has delivered all that it had found."""
        self._rounds.release()


def call_before_ending(function: Callable[[Any], None]) -> contextlib.ExitStack | None:
    """Patch wandb to call `function` with a run that is about to end, or with W&B's library if all are.

    Returns a stack that undoes the patches, or None until wandb is imported. The classes are patched, as a short run
    may open and end before the sink has looked for it.
    """
    methods = []
    for module, class_name, method in _ENDINGS:
        owner = getattr(sys.modules.get(module), class_name, None)
        if not hasattr(owner, method):
            return None
        methods.append((owner, method))
    pid = os.getpid()

    def before(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if args and os.getpid() == pid:
            with contextlib.suppress(AttributeError, TypeError):  # another version's run must still end
                function(args[0])

    patches = contextlib.ExitStack()
    for owner, method in methods:
        patches.enter_context(wrap(owner, method, before))
    return patches


def has_ended(wandb_run: Any) -> bool:
    library = getattr(wandb_run, "_wl", None)
    connection = getattr(library, "_connection", None)
    is_finished = getattr(wandb_run, "_is_finished", False)
    return bool(is_finished or getattr(connection, "_torn_down", False))
