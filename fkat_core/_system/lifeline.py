"""Tells the watcher the moment at which this process begins to die.

Before Linux 6.15, the watcher has to read the exit status in /proc before the parent takes it, and a pidfd wakes it
too late for that. The kernel frees a robust mutex first of all, long before it has freed the process's memory.
"""

import ctypes
import mmap
import os
import sys
import threading

from fkat_core._system.shared_state import memory_file

_PROCESS_SHARED = 1
_ROBUST = 1


class Lifeline:
    """A mutex at the start of the file `descriptor`, which the thread that creates this holds. On Linux only."""

    def __init__(self) -> None:
        self.descriptor = memory_file("fkat-lifeline")
        os.ftruncate(self.descriptor, mmap.PAGESIZE)
        self._memory = mmap.mmap(self.descriptor, mmap.PAGESIZE)
        self._mutex = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(self._memory)))
        self._holder = threading.current_thread()
        if sys.platform == "linux":
            libc = ctypes.CDLL(None)
            attributes = ctypes.c_uint64()
            libc.pthread_mutexattr_init(ctypes.byref(attributes))
            libc.pthread_mutexattr_setpshared(ctypes.byref(attributes), _PROCESS_SHARED)
            libc.pthread_mutexattr_setrobust(ctypes.byref(attributes), _ROBUST)
            libc.pthread_mutex_init(self._mutex, ctypes.byref(attributes))
            # The page must stay mapped for as long as the mutex is held, even through Python's teardown.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._memory))
            libc.pthread_mutex_lock(self._mutex)

    def release(self) -> None:
        """Close the descriptor, and unlock and unmap the mutex if this thread holds it.

        Only the holder can unlock it, so on any other thread its page has to stay mapped.
        """
        os.close(self.descriptor)
        if sys.platform == "linux" and self._holder is threading.current_thread():
            ctypes.CDLL(None).pthread_mutex_unlock(self._mutex)
            ctypes.pythonapi.Py_DecRef(ctypes.py_object(self._memory))
            self._memory.close()
