"""One torch.profiler session: start, stop and export. This is all that the training thread does."""

import contextlib
import ctypes
import functools
import gzip
import json
import os
import shutil
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity

from fkat_core import Run, Window
from fkat_core.toolkit import device_of, is_capturing, move_redacted
from fkat_torchprof import _categories, _files, _rivals
from fkat_torchprof._budget import Budget
from fkat_torchprof._cupti import Cupti
from fkat_torchprof._options import Options

_recording: list["Capture"] = []


class Capture:
    def __init__(self, run: Run, window: Window, options: Options, cupti: Cupti) -> None:
        self._run = run
        self._window = window
        self._options = options
        self._cupti = cupti
        self._thread = threading.get_ident()
        self._undo = contextlib.ExitStack()
        self._annotations = _rivals.Annotations()
        self._is_cancelled = False
        self._error: Exception | None = None
        self._budget: Budget | None = None
        self.is_exported = self.was_too_large = False

        arguments = options.arguments
        device = device_of(run.bridge.model)
        self._gpu = device if device is not None and device.type == "cuda" else None
        if not (window.is_asked_for or arguments["activities"]):
            arguments["activities"] = ["cpu"]
            if device is not None:  # CUPTI has not been shown to leave a job as fast and as stable as it was
                run.budget.leave_out("the device's kernels, which `fkat profile torchprof` records.")
        arguments["activities"] = _activities(arguments["activities"], run, self._gpu is not None)
        arguments["experimental_config"] = _experimental_config(arguments, options.memory_timeline)
        self._on_trace_ready = arguments.pop("on_trace_ready", None)
        if options.execution_trace:
            observer = torch.profiler.ExecutionTraceObserver()
            observer.register_callback(str(window.folder / _files.RAW_EXECUTION_TRACE))
            arguments["execution_trace_observer"] = observer
        self._profiler = _rivals.unregistered_profiler(**arguments)
        self.expects_kernels = self._profiler.use_device is not None
        self._uses_cupti = self._profiler.use_device == "cuda"

    def start(self, budget: Budget | None) -> None:
        profiler, run = self._profiler, self._run
        _install_fork_hook()
        with self._on_gpu(), self._cupti.attaching():
            with _quiet_kineto(), _without_importing_inductor(), _signals_blocked():
                _prepare(profiler)
            if self._uses_cupti:
                self._cupti.warm_up(self._gpu)
        self._undo.callback(self._remove_observer)
        self._undo.enter_context(self._annotations.following())
        _recording.append(self)
        with self._on_gpu(), _without_importing_inductor():
            profiler.start_trace()
        if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
            profiler.add_metadata_json("distributedInfo", json.dumps({"rank": run.rank, "world_size": run.world_size}))
        self._undo.enter_context(_rivals.on_arrival(self._give_way))
        if budget:
            self._budget = budget
            budget.open()

    def stop(self) -> None:
        if self._error:
            raise self._error
        if self in _recording:
            self._finish(may_detach=self._window.reason != "continuous" or self._window.last)

    def disown(self) -> None:
        """In a forked child, such as a DataLoader worker, which would otherwise record for as long as it lives."""
        torch.autograd.profiler._run_on_profiler_stop()
        if _rivals.thread_has_session():
            _rivals.discard_session()
        if self._profiler.with_stack:
            sys.setprofile(None)

    def _give_way(self) -> None:
        """Called from inside the job's own profiler, so it must not raise."""
        if self not in _recording or self._is_cancelled:
            return
        try:
            if threading.get_ident() == self._thread:
                self._run.warn("the job's own torch profiler has started, so ours ends its window and gives way.")
                self._finish(may_detach=False)
            else:
                self._cancel()
        except Exception as error:
            self._error = error

    def _cancel(self) -> None:
        """Free Kineto from another thread. Our events stay with the thread that began them, which drops them later.

        Left to itself, Kineto would try to stop a session on this thread, and some releases fail if there is none.
        """
        self._is_cancelled = True
        if not _rivals.thread_has_session():
            self._begin_empty_session()
            torch._C._autograd._disable_profiler()

    def _finish(self, may_detach: bool) -> None:
        _recording.remove(self)
        # Lightning's PyTorchProfiler stops whichever session it finds.
        is_intact = _rivals.thread_has_session() and not self._is_cancelled
        with self._undo:
            try:
                if budget := self._budget:
                    with contextlib.closing(budget):  # before the stop, whose memory it would take for more events
                        self.was_too_large = budget.is_overdrawn()
                if is_intact:
                    self._annotations.end_all()
                    if self.was_too_large:
                        self._forget_events()
                    self._stop_session(may_detach)
            finally:
                if _rivals.thread_has_session():  # it was cancelled, or a CUDA error came before the stop
                    _rivals.discard_session()
                if not self._is_cancelled:
                    torch.autograd.profiler._run_on_profiler_stop()
        if not is_intact:
            self._run.warn("the job's own torch profiler has cancelled a window, so ours gives way.")
        elif not self.was_too_large:
            self._export()
        self._profiler.profiler = None  # the events would otherwise wait for the garbage collector

    def _forget_events(self) -> None:
        """Stopping would take five times their memory. Kineto is left to stop an empty session instead."""
        _rivals.discard_session()
        self._begin_empty_session()

    def _begin_empty_session(self) -> None:
        session: Any = self._profiler.profiler
        torch._C._autograd._enable_profiler(session.config(), session.kineto_activities)

    def _stop_session(self, may_detach: bool) -> None:
        # The scheduler keeps a window open through a capture, unless training itself ends in it.
        may_wait = not (self._run.crash or is_capturing())
        if not may_wait and self._profiler.profiler:
            self._profiler.profiler.use_device = None  # so that torch does not wait for a GPU that may be stuck
        detaches = self._uses_cupti and may_detach and may_wait
        with self._on_gpu(), self._cupti.detaching(self._gpu) if detaches else contextlib.nullcontext():
            self._profiler.stop_trace()

    def _on_gpu(self) -> contextlib.AbstractContextManager[object]:
        """torch's profiler waits for the current device, which is GPU 0 in a job that never calls `set_device`."""
        return torch.cuda.device(self._gpu) if self._uses_cupti and self._gpu else contextlib.nullcontext()

    def _remove_observer(self) -> None:
        if observer := self._profiler.execution_trace_observer:
            observer.stop()
            if "execution_trace_observer" not in self._options.profile or self._options.execution_trace:
                observer.cleanup()

    def _export(self) -> None:
        profiler: Any = self._profiler
        folder = self._window.folder
        raw, trace = folder / _files.RAW_TRACE, folder / _files.TRACE
        profiler.export_chrome_trace(str(raw))
        if not raw.exists():  # Kineto raises nothing
            self._run.warn("a trace could not be written. Is the disk full?")
            return
        move_redacted(raw, trace, in_lists=profiler.record_shapes or profiler.with_flops)
        if (graph := folder / _files.RAW_EXECUTION_TRACE).exists():
            move_redacted(graph, folder / _files.EXECUTION_TRACE)
        self.is_exported = True
        if profiler.with_flops:  # the trace leaves them out
            events = profiler.profiler.kineto_results.events()
            flops = {event.correlation_id(): count for event in events if (count := event.flops())}
            (folder / _files.FLOPS).write_text(json.dumps(flops))
        if self._options.memory_timeline:
            _categories.export_in_background(profiler, folder)
        if self._on_trace_ready:
            profiler.export_chrome_trace = functools.partial(_copy_trace, trace)  # Kineto exports only once
            self._on_trace_ready(profiler)


def _activities(wanted: Any, run: Run, has_gpu: bool) -> list[Any]:
    supported = {activity.name.lower(): activity for activity in torch.profiler.supported_activities()}
    if not wanted:
        # Recording a device that the job has not touched would initialise it.
        in_use = [name for name in supported if getattr(getattr(torch, name, None), "is_initialized", bool)()]
        return [supported[name] for name in {"cpu", *in_use} if has_gpu or name != "cuda"]
    found = []
    for activity in [wanted] if isinstance(wanted, str) else wanted:
        if isinstance(activity, str) and activity.lower() not in supported:
            run.warn(f"this torch cannot record the activity {activity} here, so it is left out.")
        elif (chosen := supported[activity.lower()] if isinstance(activity, str) else activity) not in found:
            found.append(chosen)
    return found or [ProfilerActivity.CPU]


def _experimental_config(arguments: dict[str, Any], needs_events: bool) -> Any:
    config_class: Any = torch._C._profiler._ExperimentalConfig
    if (given := arguments.get("experimental_config")) is not None:
        return config_class(**given) if isinstance(given, dict) else given
    needs_events |= any(arguments.get(name) for name in ("with_stack", "with_flops", "on_trace_ready"))
    # trace_only, which older versions lack, halves the time that stopping takes.
    return config_class(trace_only=True) if hasattr(config_class, "trace_only") and not needs_events else None


def _copy_trace(trace: Path, path: str, **_: object) -> None:
    with trace.open("rb") as source, (gzip.open if str(path).endswith(".gz") else open)(path, "wb") as target:
        shutil.copyfileobj(source, target)


def _prepare(profiler: Any) -> None:
    """torch 2.11 warns of each profiler that does not accumulate its events. One that does is slow to stop."""
    profiler.acc_events = True
    profiler.prepare_trace()
    profiler.acc_events = profiler.profiler.acc_events = False


@contextlib.contextmanager
def _quiet_kineto() -> Iterator[None]:
    """Kineto announces each start and stop on stderr. It reads its log level once, in the first session."""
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
    """Kineto starts a thread, which would take the signals that the job blocks later."""
    faults = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - faults)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


@contextlib.contextmanager
def _without_importing_inductor() -> Iterator[None]:
    """torch asks `hasattr(torch, "_inductor")`, which imports it: two seconds, in a job that has no use for it."""
    lazy: set[str] = getattr(torch, "_lazy_modules", set())
    hidden = lazy & {"_inductor"}
    lazy -= hidden
    try:
        yield
    finally:
        lazy |= hidden


@functools.cache
def _install_fork_hook() -> None:
    os.register_at_fork(after_in_child=_disown_after_fork)


def _disown_after_fork() -> None:
    while _recording:
        _recording.pop().disown()
    # At exit, Kineto would wait for its thread, which a forked child lacks. So the child ends before C++'s destructors.
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):
        libc.on_exit(libc._exit, None)
        libc["__cxa_atexit"](libc.fflush, None, None)
