"""Starts a process that is no child of this one, in a way that the job cannot notice.

The usual way is a child that starts the process and ends at once. The job's `os.wait()` or SIGCHLD handler would
meet that child. Linux hides one that was cloned with no exit signal from both, for as long as it calls no `exec`.
So the child in between is such a clone, and all it runs is the C library's `system`.
"""

import contextlib
import ctypes
import functools
import operator
import os
import shlex
import signal
import socket
import sys
from collections.abc import Iterator, Sequence

from fkat_core._system.processes import await_readable
from fkat_core._system.threads import start_thread

# It shares our memory and descriptors, so nothing is copied, and the calling thread waits for its end.
_CLONE_FLAGS = 0x100 | 0x400 | 0x4000  # CLONE_VM, CLONE_FILES and CLONE_VFORK
_OWN_CLONES = ctypes.c_uint(0x8000_0000 | 0x2000_0000)  # __WCLONE and __WNOTHREAD
_PR_SET_CHILD_SUBREAPER = 36
_PR_GET_CHILD_SUBREAPER = 37
_STACK_BYTES = 256 * 1024
_START_PATIENCE = 10.0


def start_detached(command: Sequence[str]) -> socket.socket:
    """Start the command as no child of ours, and return a socket that is connected to it.

    The command gets the descriptor of its end as a last argument, and has to send a byte on it once it has started.
    """
    ours, theirs = connected_pair()
    with theirs:
        theirs.set_inheritable(True)
        line = f"exec {shlex.join(command)} {theirs.fileno()} </dev/null >/dev/null 2>&1"
        if sys.platform != "linux":
            os.system(f"{line} &")
        elif os.getpid() == 1:
            # Every orphan in a container goes to its first process, so here the clone stays on as the parent.
            start_thread("keeper", _run_in_clone, ctypes.CDLL(None), line)
            await_readable(ours.fileno(), _START_PATIENCE)
        else:
            libc = ctypes.PyDLL(None)  # which keeps the GIL, so that no other thread sees the clone
            with _signals_blocked(), _adopting_no_orphans(libc):
                _run_in_clone(libc, f"{line} &")
    return ours


def connected_pair() -> tuple[socket.socket, socket.socket]:
    """Two sockets that block, whatever default timeout the job has set."""
    pair = socket.socketpair()
    for end in pair:
        end.setblocking(True)
    return pair


def _run_in_clone(libc: ctypes.CDLL, line: str) -> None:
    stack = ctypes.create_string_buffer(_STACK_BYTES)
    top = ctypes.c_void_p((ctypes.addressof(stack) + _STACK_BYTES) & -16)  # aligned to 16 bytes
    clone = functools.partial(libc.clone, libc.system, top, _CLONE_FLAGS, os.fsencode(line))
    reap = functools.partial(libc.waitpid, -1, None, _OWN_CLONES)
    # Both are called with no Python in between, where another thread could get a turn.
    pid, _ = map(operator.call, [clone, reap])
    if pid < 0:  # an emulator such as QEMU knows only the usual clones
        os.system(line)


@contextlib.contextmanager
def _signals_blocked() -> Iterator[None]:
    """Block all signals on this thread. The clone inherits the job's handlers, and must not run them."""
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


@contextlib.contextmanager
def _adopting_no_orphans(libc: ctypes.CDLL) -> Iterator[None]:
    """Stop being a subreaper during the block, as a job that is one would get our process back as its child."""
    is_subreaper = ctypes.c_int()
    libc.prctl(_PR_GET_CHILD_SUBREAPER, ctypes.byref(is_subreaper))
    try:
        libc.prctl(_PR_SET_CHILD_SUBREAPER, 0)
        yield
    finally:
        libc.prctl(_PR_SET_CHILD_SUBREAPER, is_subreaper.value)
