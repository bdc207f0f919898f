"""Sets up torch's profiler so that the job notices as little of it as possible."""

import contextlib
import os
import signal
from collections.abc import Iterator
from typing import Any

import torch
from torch.profiler import ProfilerActivity

from fkat_core import Run

_NEED_EVENTS = ("with_stack", "with_flops", "on_trace_ready")


def activities(wanted: Any, run: Run, has_gpu: bool) -> list[Any]:
    """What torch is to record. `wanted` may hold names and torch's own values, or be empty."""
    supported = {kind.name.lower(): kind for kind in torch.profiler.supported_activities()}
    if not wanted:
        # Recording a device that the job has not touched would initialise it.
        in_use = {"cpu", *filter(_is_initialized, supported)}
        return [supported[name] for name in in_use if has_gpu or name != "cuda"]

    if isinstance(wanted, str):
        wanted = [wanted]
    found = []
    for activity in wanted:
        if isinstance(activity, str):
            if activity.lower() not in supported:
                run.warn(f"this torch cannot record the activity {activity} here, so it is left out.")
                continue
            activity = supported[activity.lower()]
        if activity not in found:
            found.append(activity)
    return found or [ProfilerActivity.CPU]


def experimental_config(arguments: dict[str, Any], needs_events: bool) -> Any:
    """The value for the profiler's `experimental_config`: the user's, or else the cheapest that will do."""
    config_class: Any = torch._C._profiler._ExperimentalConfig
    given = arguments.get("experimental_config")
    if given is not None:
        return config_class(**given) if isinstance(given, dict) else given
    if needs_events or any(arguments.get(name) for name in _NEED_EVENTS):
        return None
    # trace_only, which older versions lack, halves the time that stopping takes.
    return config_class(trace_only=True) if hasattr(config_class, "trace_only") else None


def prepare(profiler: Any) -> None:
    with _quiet_kineto(), without_importing_inductor(), _signals_blocked():
        # torch 2.11 warns of each profiler that does not accumulate its events. One that does is slow to stop.
        profiler.acc_events = True
        profiler.prepare_trace()
        profiler.acc_events = False
        profiler.profiler.acc_events = False


@contextlib.contextmanager
def without_importing_inductor() -> Iterator[None]:
    """Hide `torch._inductor` from the profiler, whose `hasattr` would take two seconds to import it for nothing."""
    lazy: set[str] = getattr(torch, "_lazy_modules", set())
    hidden = lazy & {"_inductor"}
    lazy -= hidden
    try:
        yield
    finally:
        lazy |= hidden


def _is_initialized(device_type: str) -> bool:
    module: Any = getattr(torch, device_type, None)
    return hasattr(module, "is_initialized") and module.is_initialized()


@contextlib.contextmanager
def _quiet_kineto() -> Iterator[None]:
    """Keep Kineto from logging each start and stop on stderr. It reads its log level once, in the first session."""
    if "KINETO_LOG_LEVEL" in os.environ:
        yield
        return
    os.environ["KINETO_LOG_LEVEL"] = "6"
    try:
        yield
    finally:
        del os.environ["KINETO_LOG_LEVEL"]


@contextlib.contextmanager
def _signals_blocked() -> Iterator[None]:
    """Block signals while Kineto starts its thread, which would otherwise take those that the job blocks later."""
    faults = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - faults)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)
