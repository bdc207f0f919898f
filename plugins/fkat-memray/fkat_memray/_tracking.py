"""Starts and stops memray's tracker, without disturbing the job's own profilers."""

import contextlib
import cProfile
import ctypes
import functools
import gc
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import memray

from fkat_core import StandAside
from fkat_core.toolkit import patch, redact_command, start_thread, switch_interval, wrap
from fkat_torch import profile_hook

_CHECK_SECONDS = 0.02
_UNDISTURBED = 0.05


class Tracking:
    """Records one window's allocations to a capture file, and stops early for a profiler of the job's."""

    def __init__(self, path: Path, arguments: dict[str, Any]) -> None:
        self.was_too_large = False
        self.was_displaced = False
        self._path = path
        self._running: list[Any] = []
        self._undo = contextlib.ExitStack()
        self._closed = threading.Event()
        self._threads: list[threading.Thread] = []
        # memray copies the command line into the capture, and fails on bytes that the locale could not decode.
        command = [_decodable(word) for word in redact_command(sys.argv)]
        # Compressing on exit would happen on the training thread.
        destination = memray.FileDestination(path, compress_on_exit=False)
        with patch(sys, "argv", command):
            self._tracker = memray.Tracker(destination=destination, **arguments)

    def start(self) -> None:
        name_thread = vars(threading.Thread).get("_set_os_name")
        self._start_on_another_thread()
        _keep_from_children(self._path)
        if name_thread is not None:  # from Python 3.14 on, where memray would leave its wrapper on it for good
            self._undo.callback(setattr, threading.Thread, "_set_os_name", name_thread)
        self._watch_for_other_profilers()

    def limit_size(self, limit: int, on_half_full: Callable[[], None]) -> None:
        """Stop when the capture reaches this size. memray maps it into memory, so it counts as the job's."""
        self._threads.append(start_thread("memray", self._watch_size, limit, on_half_full))

    def close(self) -> None:
        self._closed.set()
        try:
            for thread in self._threads:  # first, as none may end while memray goes through them
                thread.join()
        finally:
            self._stop()

    def _start_on_another_thread(self) -> None:
        """Start the tracker on a short-lived thread.

        memray cuts from the starting thread's stacks as many frames as it had then, which would be the user's.
        """
        errors: list[Exception] = []

        def enter() -> None:
            try:
                with _no_thread_ending():
                    self._tracker.__enter__()
                self._running.append(self._tracker)
                if self._closed.is_set():  # a signal handler has raised while the training thread waited
                    self._stop()
            except Exception as error:
                errors.append(error)

        was_collecting = gc.isenabled()
        try:
            gc.disable()  # a finalizer that ran while memray copies the stacks would leave it dead frames
            start_thread("memray", enter, is_profiled=True).join()  # or memray would keep its dead frames
        finally:
            if was_collecting:
                gc.enable()
        if errors and "more than one Tracker" in str(errors[0]):
            raise StandAside("the job's own memray tracker is running, so this window is skipped.")
        if errors:
            raise errors[0]

    def _watch_for_other_profilers(self) -> None:
        # A process can have one tracker, and each takes this lock before it looks for another.
        lock = getattr(memray._memray, "tracker_creation_lock", None)
        if lock:
            announced = _AnnouncedLock(lock, self._give_way)
            self._undo.enter_context(patch(memray._memray, "tracker_creation_lock", announced))
        self._undo.enter_context(profile_hook.before_torch_takes_it(self._give_way))
        for profiler, method in _profilers_on_the_hook():
            self._undo.enter_context(wrap(profiler, method, lambda *_: self._give_way()))

    def _watch_size(self, limit: int, on_half_full: Callable[[], None]) -> None:
        with contextlib.suppress(OSError), self._path.open("rb", buffering=0) as file:
            while not self._closed.wait(_CHECK_SECONDS):
                if _has_reached(file.fileno(), limit // 2):
                    on_half_full()
                if _has_reached(file.fileno(), limit):
                    self.was_too_large = True
                    self._stop()
                    return

    def _give_way(self) -> None:
        self.was_displaced = True
        self.close()

    def _stop(self) -> None:
        try:
            tracker = self._running.pop()
        except IndexError:
            return
        self._undo.close()
        thread_hook: Any = threading.getprofile()
        with _no_thread_ending():
            _keeping_the_jobs_profiler(functools.partial(tracker.__exit__, None, None, None))
        if thread_hook is not memray.start_thread_trace:  # type: ignore[attr-defined]
            threading.setprofile(thread_hook)


def _decodable(word: str) -> str:
    return word.encode(errors="surrogateescape").decode(errors="replace")


def _has_reached(capture: int, size: int) -> bool:
    """Whether memray has written beyond `size` bytes. It makes the file longer than that, and the rest is zeros."""
    return any(os.pread(capture, 64, size))


def _profilers_on_the_hook() -> Iterator[tuple[type, str]]:
    """The profilers that need Python's profile hook, each with the method that starts it.

    memray takes the hook back whenever native code calls `PyGILState_Ensure`, as a ctypes callback and VizTracer do.
    """
    if not hasattr(sys, "monitoring"):  # from Python 3.12 on, both use that instead of the hook
        yield cProfile.Profile, "enable"
        if "viztracer" in sys.modules:
            yield sys.modules["viztracer"].VizTracer, "start"


@contextlib.contextmanager
def _no_thread_ending() -> Iterator[None]:
    """Discourage thread switches while memray sets or clears every thread's profile hook.

    Python does that in a loop that runs audit hooks, such as filelock's. If the GIL changes hands in one and a thread
    ends, the loop goes on in freed memory.
    """
    with switch_interval(_UNDISTURBED):
        time.sleep(0)  # a thread that already waits for the GIL has the old interval
        yield


def _keep_from_children(path: Path) -> None:
    """Keep programs that the job starts from inheriting memray's descriptors for its capture and a file in /proc."""
    for link in Path("/proc/self/fd").glob("*"):
        with contextlib.suppress(OSError):
            target = link.readlink()
            if target == path.resolve() or target.is_relative_to(f"/proc/{os.getpid()}"):
                os.set_inheritable(int(link.name), False)


class _AnnouncedLock:
    """A lock that calls a function before it is taken."""

    def __init__(self, lock: Any, before: Callable[[], None]) -> None:
        self._lock = lock
        self._before = before

    def __enter__(self) -> None:
        self._before()
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()


def _keeping_the_jobs_profiler(stop: Callable[[], object]) -> None:
    """Call `stop`, and put back the profile hook if cProfile or torch's profiler has taken it, as memray clears it."""
    owner = sys.getprofile()
    function = None
    if owner is not None and not type(owner).__module__.startswith("memray"):
        function = _address_of_hook(owner)
    else:
        owner = None  # memray learns that its hook has gone when this object is freed
    stop()
    if function:  # `sys.setprofile` cannot put back a hook that is written in C
        ctypes.pythonapi.PyEval_SetProfile(ctypes.c_void_p(function), ctypes.py_object(owner))


def _address_of_hook(owner: object) -> int | None:
    """The address of the profile hook's C function, or None.

    The thread's state has it two words before `owner`, the object that `sys.getprofile` returns.
    """
    returns_words = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_void_p * 16))
    get_thread_state = returns_words(("PyThreadState_Get", ctypes.pythonapi))
    words: list[int | None] = list(get_thread_state().contents)
    if id(owner) not in words:
        return None
    return words[words.index(id(owner)) - 2]
