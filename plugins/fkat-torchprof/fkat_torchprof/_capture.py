"""One torch.profiler session: start, stop and export. This is all that the training thread does."""

import contextlib
import ctypes
import functools
import gzip
import json
import os
import shutil
import sys
import threading
from pathlib import Path
from typing import Any

import torch

from fkat_core import Run, Window
from fkat_core.toolkit import device_of, is_capturing, move_redacted
from fkat_torchprof import _categories, _files, _rivals, _starting
from fkat_torchprof._budget import Budget
from fkat_torchprof._cupti import Cupti
from fkat_torchprof._options import Options

_recording: list["Capture"] = []


class Capture:
    """Records one window with torch's profiler, and writes its trace to the window's folder."""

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
        self.is_exported = False
        self.was_too_large = False

        device = device_of(run.bridge.model)
        self._gpu = device if device is not None and device.type == "cuda" else None
        arguments = self._profiler_arguments(has_device=device is not None)
        self._on_trace_ready = arguments.pop("on_trace_ready", None)
        self._profiler = _rivals.unregistered_profiler(**arguments)
        self.expects_kernels = self._profiler.use_device is not None
        self._uses_cupti = self._profiler.use_device == "cuda"

    def start(self, budget: Budget | None) -> None:
        _install_fork_hook()
        with self._on_gpu(), self._cupti.attaching():
            _starting.prepare(self._profiler)
            if self._uses_cupti:
                self._cupti.warm_up(self._gpu)
        self._undo.callback(self._remove_observer)
        self._undo.enter_context(self._annotations.following())
        _recording.append(self)
        with self._on_gpu(), _starting.without_importing_inductor():
            self._profiler.start_trace()
        if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
            ranks = {"rank": self._run.rank, "world_size": self._run.world_size}
            self._profiler.add_metadata_json("distributedInfo", json.dumps(ranks))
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
        """Stop in a forked child, such as a DataLoader worker, which would otherwise record for all its life."""
        torch.autograd.profiler._run_on_profiler_stop()
        if _rivals.thread_has_session():
            _rivals.discard_session()
        if self._profiler.with_stack:
            sys.setprofile(None)

    def _profiler_arguments(self, has_device: bool) -> dict[str, Any]:
        run = self._run
        options = self._options
        arguments = options.arguments
        wanted = arguments["activities"]
        if not wanted and not self._window.is_asked_for:
            wanted = ["cpu"]
            if has_device:  # CUPTI has not been shown to leave a job as fast and as stable as it was
                run.budget.leave_out("the device's kernels, which `fkat profile torchprof` records.")
        arguments["activities"] = _starting.activities(wanted, run, has_gpu=self._gpu is not None)
        config = _starting.experimental_config(arguments, needs_events=options.memory_timeline)
        arguments["experimental_config"] = config
        if options.execution_trace:
            observer = torch.profiler.ExecutionTraceObserver()
            observer.register_callback(str(self._window.folder / _files.RAW_EXECUTION_TRACE))
            arguments["execution_trace_observer"] = observer
        return arguments

    def _give_way(self) -> None:
        """End or cancel our session for the job's own profiler. This runs inside that one, so it must not raise."""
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
                if self._budget:
                    # The budget is closed first, or it would mistake the stop's memory for more events.
                    with contextlib.closing(self._budget):
                        self.was_too_large = self._budget.is_overdrawn()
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
        """Drop the events, and leave Kineto an empty session to stop. Stopping would take five times their memory."""
        _rivals.discard_session()
        self._begin_empty_session()

    def _begin_empty_session(self) -> None:
        session: Any = self._profiler.profiler
        torch._C._autograd._enable_profiler(session.config(), session.kineto_activities)

    def _stop_session(self, may_detach: bool) -> None:
        # The scheduler keeps a window open while a CUDA graph is captured, unless training itself ends in it.
        may_wait = not (self._run.crash or is_capturing())
        if not may_wait and self._profiler.profiler:
            self._profiler.profiler.use_device = None  # so that torch does not wait for a GPU that may be stuck
        detaching: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        if self._uses_cupti and may_detach and may_wait:
            detaching = self._cupti.detaching(self._gpu)
        with self._on_gpu(), detaching:
            self._profiler.stop_trace()

    def _on_gpu(self) -> contextlib.AbstractContextManager[object]:
        """Make the model's GPU current. torch's profiler waits for the current one, which is 0 without `set_device`."""
        if self._uses_cupti and self._gpu:
            return torch.cuda.device(self._gpu)
        return contextlib.nullcontext()

    def _remove_observer(self) -> None:
        observer = self._profiler.execution_trace_observer
        if not observer:
            return
        observer.stop()
        options = self._options
        is_ours = options.execution_trace or "execution_trace_observer" not in options.profile
        if is_ours:
            observer.cleanup()

    def _export(self) -> None:
        profiler: Any = self._profiler
        folder = self._window.folder
        raw_trace = folder / _files.RAW_TRACE
        trace = folder / _files.TRACE
        profiler.export_chrome_trace(str(raw_trace))
        if not raw_trace.exists():  # Kineto raises nothing
            self._run.warn("a trace could not be written. Is the disk full?")
            return
        move_redacted(raw_trace, trace, in_lists=profiler.record_shapes or profiler.with_flops)
        raw_graph = folder / _files.RAW_EXECUTION_TRACE
        if raw_graph.exists():
            move_redacted(raw_graph, folder / _files.EXECUTION_TRACE)
        self.is_exported = True

        if profiler.with_flops:
            _export_flops(profiler, folder / _files.FLOPS)
        if self._options.memory_timeline:
            _categories.export_in_background(profiler, folder)
        if self._on_trace_ready:
            # Kineto exports only once, so the user's callback is given a copy.
            profiler.export_chrome_trace = functools.partial(_copy_trace, trace)
            self._on_trace_ready(profiler)


def _export_flops(profiler: Any, path: Path) -> None:
    """Save each operator's FLOPs, which the trace leaves out."""
    flops = {}
    for event in profiler.profiler.kineto_results.events():
        count = event.flops()
        if count:
            flops[event.correlation_id()] = count
    path.write_text(json.dumps(flops))


def _copy_trace(trace: Path, path: str, **_: object) -> None:
    opener = gzip.open if str(path).endswith(".gz") else open
    with trace.open("rb") as source, opener(path, "wb") as target:
        shutil.copyfileobj(source, target)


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
