"""A profiler that reports only its first window, and only once a second has been asked for."""

import contextlib

from fkat_core import hookimpl, hookspec

LINE = {"location": "library.py:1", "function": "copy", "source": "strdup(text)"}


class Hooks:
    @hookspec
    def on_allocations(self, stage, last_step, steps, leaked):
        """The hook as memray's plugin has it."""


class LateProfiler:
    def __init__(self):
        self.windows = []

    @hookimpl
    def add_hookspecs(self):
        return Hooks

    @hookimpl(optionalhook=True)
    def allocation_profiler(self):
        return "late"

    @hookimpl
    @contextlib.contextmanager
    def on_schedule_fire(self, run, window):
        yield
        if window.reason == "request":
            self.windows.append(window)
        if len(self.windows) == 2:
            first = self.windows[0]
            leaked = [LINE | {"bytes": first.steps * 1_000_000}]
            run.hook.on_allocations(stage="train", last_step=first.last_step, steps=first.steps, leaked=leaked)
            run.request_stop("the report is made")
