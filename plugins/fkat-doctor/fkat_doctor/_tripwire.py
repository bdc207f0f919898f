"""Catches the line of a native call that holds the GIL.

No thread can look while such a call runs, and when it returns, the training thread may move on before the
sampler gets its turn. So a timer of the C library, which needs no GIL, leaves the interpreter a pending call.
The main thread makes it as soon as the native call returns, still on that line.
"""

import _thread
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
_listeners: dict[Callable[[FrameType], None], int] = {}  # with the process of each, as a fork inherits them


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
    try:
        for listener, process in _listeners.items():
            if process == os.getpid():
                listener(sys._getframe(1))
    except Exception:
        pass
    except BaseException as error:  # a signal handler's, such as Ctrl-C, which ctypes would swallow
        arguments = ctypes.c_ulong(_thread.get_ident()), ctypes.py_object(type(error))
        _thread.start_new_thread(ctypes.pythonapi.PyThreadState_SetAsyncExc, arguments)
    return 0


_callback = _PendingCall(_on_main_thread)
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_callback))  # a call may still be pending when the interpreter ends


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
                _listeners[listener] = os.getpid()

    def set(self, seconds: float) -> None:
        """It trips unless it is set again within this time. Zero disarms it."""
        if self._timer is not None:
            self._times[2], self._times[3] = divmod(int(seconds * 1e9), 10**9)
            self._library.timer_settime(self._timer, 0, self._times, None)

    def close(self) -> None:
        timer, self._timer = self._timer, None
        if timer is not None:
            self._library.timer_delete(timer)
            del _listeners[self._listener]
