"""Catches the line of a native call that holds the GIL.

No thread can look while such a call runs, and when it returns, the training thread may move on before the
sampler gets its turn. So a timer of the C library, which needs no GIL, leaves the interpreter a pending call.
The main thread makes it as soon as the native call returns, still on that line.
"""

import contextlib
import ctypes
import os
import sys
import time
from collections.abc import Callable
from types import FrameType

_SIGEV_THREAD = 2
_MACHINES = ("x86_64", "aarch64")
_PendingCall = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)
_listeners: list[Callable[[FrameType], None]] = []


class _Event(ctypes.Structure):
    """Linux's `sigevent`."""

    _fields_ = (
        ("argument", ctypes.c_void_p),
        ("signal", ctypes.c_int),
        ("how", ctypes.c_int),
        ("function", ctypes.c_void_p),
        ("rest", ctypes.c_char * 40),
    )


def _on_main_thread(_: object) -> int:
    with contextlib.suppress(Exception):
        for listener in _listeners:
            listener(sys._getframe(1))
    return 0


_callback = _PendingCall(_on_main_thread)  # never freed, since a call may still be pending when a run ends


class Tripwire:
    """The listener runs between any two instructions of the job, so it must take no lock."""

    def __init__(self, listener: Callable[[FrameType], None]) -> None:
        self._listener = listener
        self._timer: ctypes.c_void_p | None = None
        self._times = (ctypes.c_long * 4)()  # the period, then the delay, each as seconds and nanoseconds
        if sys.platform != "linux" or os.uname().machine not in _MACHINES or sys.maxsize < 2**32:
            return
        with contextlib.suppress(OSError, AttributeError):
            program = ctypes.PyDLL(None)
            self._library = program if hasattr(program, "timer_create") else ctypes.PyDLL("librt.so.1")
            add, call = (ctypes.cast(f, ctypes.c_void_p) for f in (program.Py_AddPendingCall, _callback))
            event, timer = _Event(argument=call, how=_SIGEV_THREAD, function=add), ctypes.c_void_p()
            if self._library.timer_create(time.CLOCK_MONOTONIC, ctypes.byref(event), ctypes.byref(timer)) == 0:
                self._timer = timer
                _listeners.append(listener)

    def set(self, seconds: float) -> None:
        """It trips unless it is set again within this time. Zero disarms it."""
        if self._timer is not None:
            self._times[2], self._times[3] = divmod(int(seconds * 1e9), 10**9)
            self._library.timer_settime(self._timer, 0, self._times, None)

    def close(self) -> None:
        timer, self._timer = self._timer, None
        if timer is not None:
            self._library.timer_delete(timer)
            _listeners.remove(self._listener)
