"""Keeps a default window within its memory allowance. torch cannot count its events, so they are estimated."""

import ctypes
import os
import resource
import threading
import time
from typing import Any, NamedTuple

import torch

from fkat_core import Phase, Run
from fkat_core.toolkit import start_thread
from fkat_torch import models
from fkat_torch.backward import in_backward
from fkat_torch.tensors import field, unobserved
from fkat_torchprof._interruptions import call_on_main_thread

# Measured on transformers, recurrent networks and perceptrons. Stopping is what takes most of the memory.
_BYTES_WHILE_RECORDING = 150  # for each event, erring towards more events
_BYTES_AT_STOP = 1200  # for each event
_EVENTS_FOR_A_NODE = 11  # of the autograd graph, forward and backward
_EVENTS_FOR_A_PARAMETER = 35  # in an update
_EVENTS_FOR_A_FUSED_PARAMETER = 8
_DEVICE_FACTOR = 1.5  # for the launches and the kernels
_FASTEST_GROWTH = 400_000_000  # bytes a second. Memory that grows faster holds the job's tensors
_SHORT_OPERATOR = 0.0005  # seconds
_COPIES_OF_A_BATCH = 4  # that a loader may hold while it collates
_MARGIN = 1.25
_STATM = "/proc/self/statm"


class _Reading(NamedTuple):
    """The counters from whose growth the number of events is estimated."""

    nodes: int
    """The autograd nodes that this thread has made."""
    seconds: float
    """This thread's CPU time."""
    touched: int
    """The bytes of the pages that this thread was the first to touch."""
    resident: int
    """The process's resident bytes, without those that it shares."""


class Budget:
    """Estimates how many events a window has recorded, and pauses the recording when they are too many.

    It is used on the training thread. `spent` and `limit` are numbers of events.
    """

    def __init__(self, run: Run, allowance: int, batch_bytes: int, has_device: bool) -> None:
        self._event_size = _BYTES_AT_STOP * (_DEVICE_FACTOR if has_device else 1)
        self.limit = allowance / self._event_size
        self.was_paused = False
        self.was_cut = False  # paused in the middle of a pass
        self._phase: Phase | None = None
        self._driver = run.driver
        self._update_events = _events_in_an_update(run.bridge.optimizers)
        self._room_for_samples = _COPIES_OF_A_BATCH * batch_bytes
        self._nodes = 0
        self._steps = 0
        self._growth = 0
        self._largest_batch = 0.0
        self._spent_before = 0.0
        self._pid = os.getpid()
        self._closed = threading.Event()
        self._statm: int | None = None
        self._thread: threading.Thread | None = None
        self._last = _read(None)

    @property
    def spent(self) -> float:
        """The events so far, with those of the update that is still to come."""
        events = self._nodes * _EVENTS_FOR_A_NODE + self._update_events * (self._steps + 1)
        return max(events, self._growth / _BYTES_WHILE_RECORDING)

    def bytes_for(self, nodes: int) -> int:
        """What recording would take for a step that makes this many autograd nodes."""
        return int((nodes * _EVENTS_FOR_A_NODE + self._update_events) * self._event_size)

    def open(self) -> None:
        if os.path.exists(_STATM):  # opened once, as a check runs inside the job's code and must not fail
            self._statm = os.open(_STATM, os.O_RDONLY)
        self._last = _read(self._statm)
        if self._statm is not None and threading.current_thread() is threading.main_thread():
            self._thread = start_thread("torchprof", call_on_main_thread, self._check, self._closed)

    def close(self) -> None:
        self._closed.set()
        if self.was_paused:
            torch._C._autograd._enable_record_function(True)
        if self._statm is not None:
            os.close(self._statm)
        if self._thread:
            self._thread.join()

    def has_room_after_batch(self, earlier_steps: int) -> bool:
        self._check(may_pause=False)
        self._steps = earlier_steps
        self._largest_batch = max(self._largest_batch, self.spent - self._spent_before)
        self._spent_before = self.spent
        return not self.was_paused and self.spent + _MARGIN * self._largest_batch < self.limit

    def begin_phase(self, phase: Phase) -> None:
        """Before another forward pass in the same batch, pause the recording if there is no room for that.

        In a loop that accumulates gradients with no DataLoader, one batch has many passes.
        """
        is_next_pass = self._phase == "backward" and phase == "forward"
        self._phase = phase
        if is_next_pass and not in_backward() and not self.has_room_after_batch(self._steps):
            self._pause()

    def is_overdrawn(self) -> bool:
        """Whether far too much was recorded, as when `nn.RNN` or a scripted loop runs with no check in between."""
        self._check(may_pause=False)
        return self.spent > _MARGIN * self.limit

    def _check(self, delay: float = 0.0, may_pause: bool = True) -> None:
        """Update the estimate, and pause if it is over the limit. `delay` is how long this waited for an operator."""
        if self._closed.is_set() or self.was_paused or os.getpid() != self._pid:
            return
        last = self._last
        now = _read(self._statm)
        self._last = now
        self._nodes += now.nodes - last.nodes

        # Operators without gradients make no nodes. They show as memory that this thread takes slowly, in short calls.
        growth = min(now.resident - last.resident, now.touched - last.touched)
        is_slow = growth < (now.seconds - last.seconds) * _FASTEST_GROWTH
        looks_like_events = is_slow and delay < _SHORT_OPERATOR
        is_counted = now.nodes != last.nodes or in_backward() or self._driver.phase == "optimizer"
        if growth < 0 or (looks_like_events and not is_counted):
            sample_bytes = 0
            if self._driver.phase == "input":
                sample_bytes = min(max(growth, 0), self._room_for_samples)
            self._room_for_samples -= sample_bytes
            self._growth = max(self._growth + growth - sample_bytes, 0)

        # In a backward pass, autograd would undo the switch when it restores the thread's state.
        if may_pause and self.spent > self.limit and not in_backward():
            self.was_cut = True
            self._pause()

    def _pause(self) -> None:
        self.was_paused = True
        torch._C._autograd._enable_record_function(False)


def release_memory() -> None:
    """Give freed memory back to the system, as glibc keeps the events' many small blocks."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if trim:
        trim(0)


def _read(statm: int | None) -> _Reading:
    page_size = resource.getpagesize()
    touched = 0
    resident = 0
    if statm is not None:
        _, pages, shared_pages, *_ = map(int, os.pread(statm, 200, 0).split())
        touched = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt * page_size
        resident = (pages - shared_pages) * page_size
    nodes = torch._C._autograd._get_sequence_nr()
    return _Reading(nodes, time.thread_time(), touched, resident)


def _events_in_an_update(optimizers: Any) -> int:
    """Estimate the events of one update, from a sample of each optimizer's parameters, as there may be very many."""
    events = 0.0
    for optimizer in optimizers:
        parameters = models.trained_by(optimizer)
        sample = models.first_and_last(parameters)
        is_fused = all(group.get("fused") for group in models.param_groups(optimizer))
        sample_events = 0
        with unobserved():
            for parameter in sample:
                if field(parameter, "is_cpu") and not is_fused:
                    sample_events += _EVENTS_FOR_A_PARAMETER
                else:
                    sample_events += _EVENTS_FOR_A_FUSED_PARAMETER
        events += sample_events * len(parameters) / max(len(sample), 1)
    return int(events)
