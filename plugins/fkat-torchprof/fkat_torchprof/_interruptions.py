"""Calls a function on the main thread every few milliseconds, with no signal and no hook that the job might want.

Only the thread that records can read its count of autograd nodes and pause its recording, and a batch may be huge.
"""

import ctypes
import sys
import threading
import time
from collections.abc import Callable

from fkat_core.toolkit import never_compiled

_INTERVAL = 0.002  # a fast core records a tenth of the allowance in each millisecond


def call_on_main_thread(function: Callable[[float], None], until: threading.Event) -> None:
    """Have the main thread call `function` again and again, until the event is set. Run this on another thread.

    The function gets the CPU time that the main thread took to get to it.

    Python runs a pending call between two bytecodes. It has to be a C function that returns 0. Unlike a ctypes
    callback, `PyObject_IsTrue` passes on what one of the job's signal handlers raises meanwhile.
    """
    api = ctypes.pythonapi
    call = _Call(function)
    api.Py_IncRef(ctypes.py_object(call))  # Python's queue of calls holds no reference
    clock = time.pthread_getcpuclockid(threading.main_thread().ident or 0)
    while not until.wait(_INTERVAL):
        if call.asked_at is None:
            call.asked_at = time.clock_gettime(clock)
            if api.Py_AddPendingCall(api.PyObject_IsTrue, ctypes.py_object(call)):  # the queue is full
                call.asked_at = None


class _Call:
    """An object that calls the function when Python asks whether it is true."""

    def __init__(self, function: Callable[[float], None]) -> None:
        self.asked_at: float | None = None
        self._function = function

    @never_compiled
    def __bool__(self) -> bool:
        self._function(time.thread_time() - (self.asked_at or 0))
        # Under a profile or trace hook, Python 3.11 spins for ever if a call is queued while one runs.
        if not (sys.getprofile() or sys.gettrace()):
            self.asked_at = None
        return False
