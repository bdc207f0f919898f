"""What `Run` adds to a step of a plain loop, and whether idle scheduled plugins add to that."""

import contextlib
import io
import time

from figures import mean_of

from fkat_core import Run, hookimpl

STEPS, ROUNDS = 50_000, 15


class Idle:
    default_schedule = "every 10000000 steps or every 10h"

    @hookimpl
    def on_schedule_fire(self):
        pass


def microseconds(steps):
    began = time.perf_counter()
    for _ in steps:
        pass
    return (time.perf_counter() - began) / STEPS * 1e6


def with_plugins(count):
    plugins = {f"idle{index}": Idle for index in range(count)}
    with contextlib.redirect_stderr(io.StringIO()), Run(plugins=list(plugins) or "none", local_plugins=plugins) as run:
        return microseconds(run.steps(range(STEPS)))


rounds = [(microseconds(range(STEPS)), *map(with_plugins, (0, 1, 20))) for _ in range(ROUNDS)]
print(f"Run adds {mean_of([none - bare for bare, none, *_ in rounds], 1)} µs to a step")
print(f"20 idle plugins against one: {mean_of([twenty / one for *_, one, twenty in rounds], 2)} times")
