"""Gets code of ours into DataLoader workers, forked or spawned, and reads their stacks from outside."""

import _thread
import contextlib
import faulthandler
import functools
import importlib
import os
import re
import signal
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from fkat_core._system.patches import patch
from fkat_core._system.processes import descendants, is_suspended
from fkat_core._system.stacks import Frame, format_stack, parse_dump, parse_stack, stack_of
from fkat_core._system.threads import DUMP_SIGNAL

FILE = ".worker-stacks"
_ASK_SIGNAL = DUMP_SIGNAL + 1 if DUMP_SIGNAL else None
_ANSWER = re.compile(r"^Worker (\d+):\n(.*?)\n\n", re.MULTILINE | re.DOTALL)
_PATIENCE = 0.5


class _Arrival:
    """A call to be made in each new DataLoader worker.

    multiprocessing copies its `_config` into each new Process, and pickles it for one that is not forked. There,
    unpickling this object makes the call.
    """

    def __init__(self, function: Callable[[Any], object], argument: object) -> None:
        self.function = function
        self.argument = argument

    def __reduce__(self) -> tuple[Any, ...]:
        if self in _arrivals and _starts_a_worker():
            return self.function, (self.argument,)
        return dict.get, ({}, None)  # which gives None, and needs no import


_arrivals: set[_Arrival] = set()


def in_dataloader_workers(function: Callable[[Any], object], argument: object) -> contextlib.ExitStack:
    """Until the result is closed, each new DataLoader worker first calls `function(argument)`, which must not raise.

    For a worker that is spawned both are pickled, and torch must have been imported before this call.
    """
    _follow_forks()
    arrival = _Arrival(function, argument)
    _arrivals.add(arrival)
    undo = contextlib.ExitStack()
    undo.callback(_arrivals.discard, arrival)
    process = sys.modules.get("multiprocessing.process")
    if process:
        inherited = vars(process.current_process())["_config"]
        key = f"fkat-{id(arrival)}"
        inherited[key] = arrival
        undo.callback(inherited.pop, key, None)
    return undo


@functools.cache
def _follow_forks() -> None:
    os.register_at_fork(after_in_child=_after_fork)


def _after_fork() -> None:
    if _arrivals and _starts_a_worker():
        # Not yet: until memray's own fork handler has run, a new thread would write into the parent's capture.
        from multiprocessing.util import register_after_fork

        for arrival in _arrivals:
            register_after_fork(_after_fork, functools.partial(_arrive, arrival))
    _arrivals.clear()


def _arrive(arrival: _Arrival, _: object) -> None:
    arrival.function(arrival.argument)


def _starts_a_worker() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_qualname != "BaseProcess.start":
        frame = frame.f_back
    caller = frame.f_back if frame else None
    return bool(caller and caller.f_code.co_qualname.endswith("DataLoaderIter.__init__"))


def answer_for_stacks(path: str) -> None:
    """In a DataLoader worker: arrange to write its stack to `path` when a signal asks for it, or when it crashes.

    The asking signals go to a thread of ours, so that they interrupt none of the worker's calls.
    """

    def serve(main: int) -> None:
        all_others = signal.valid_signals() - {_ASK_SIGNAL, DUMP_SIGNAL}
        signal.pthread_sigmask(signal.SIG_SETMASK, all_others)
        while True:
            signal.pause()
            frames = stack_of(main)
            stack = "".join(f'File "{file}", line {line}, in {name}\n' for file, line, name in frames)
            with contextlib.suppress(OSError):
                os.write(descriptor, f"Worker {os.getpid()}:\n{stack}\n".encode(errors="replace"))

    def set_handlers(set_torchs: Callable[[], None]) -> None:
        """Install torch's signal handlers, then faulthandler's, which hand on to them.

        In the other order, torch's would replace faulthandler's.
        """
        set_torchs()
        if not faulthandler.is_enabled():
            faulthandler.enable(descriptor, all_threads=False)

    with contextlib.suppress(Exception):
        if not DUMP_SIGNAL or not _ASK_SIGNAL:
            return
        if signal.getsignal(_ASK_SIGNAL) is not signal.SIG_DFL:
            return
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        faulthandler.register(DUMP_SIGNAL, descriptor)
        signal.signal(_ASK_SIGNAL, lambda *_: None)
        _thread.start_new_thread(serve, (_thread.get_ident(),))
        signal_handling = importlib.import_module("torch.utils.data._utils.signal_handling")
        # Not `wrap`, whose search for other names would make a forked worker copy a page for each module.
        name = "_set_worker_signal_handlers"
        patch(signal_handling, name, functools.partial(set_handlers, getattr(signal_handling, name)))


class WorkerStack(NamedTuple):
    """Where the DataLoader worker `pid` is, in `frames`, outermost first."""

    pid: int
    frames: list[Frame]

    @property
    def text(self) -> str:
        """A heading, then the frames as a traceback shows them."""
        return f"In its DataLoader worker {self.pid}:\n{format_stack(self.frames)}"


def busy_workers(process_folder: Path, pid: int) -> list[WorkerStack]:
    """The stacks of a live rank's DataLoader workers on this machine, but for those that wait for an index."""
    path = process_folder / FILE
    found: dict[int, list[Frame]] = {}
    with contextlib.suppress(OSError):
        start = path.stat().st_size
        asked = _ask_workers(pid, path)
        found = _await_answers(path, start, expected=len(asked))
        # In the others native code holds the GIL. Their frames stand still, so a handler in C may read them.
        for worker, thread in asked.items():
            if worker not in found:
                found[worker] = _dump_by_signal(thread, path)
    stacks = [WorkerStack(worker, within_worker(found[worker])) for worker in sorted(found)]
    return [stack for stack in stacks if is_busy(stack.frames)]


def _ask_workers(rank_pid: int, path: Path) -> dict[int, int]:
    """Ask each worker for its stack. Returns the id of our thread in each that was reached, by the worker's id."""
    threads = {worker: _our_thread(worker, path) for worker in descendants(rank_pid)}
    asked = {}
    for worker, thread in threads.items():
        if thread and _send(thread, _ASK_SIGNAL):
            asked[worker] = thread
    return asked


def _await_answers(path: Path, start: int, expected: int) -> dict[int, list[Frame]]:
    answers: dict[int, list[Frame]] = {}
    if expected:
        for text in _watch_file(path, start):
            answers = {int(worker): parse_stack(stack) for worker, stack in _ANSWER.findall(text)}
            if len(answers) >= expected:
                break
    return answers


def _dump_by_signal(thread: int, path: Path) -> list[Frame]:
    start = path.stat().st_size
    if not _send(thread, DUMP_SIGNAL):
        return []
    dump = ""
    for text in _watch_file(path, start):
        if text and text == dump:  # it has stopped growing
            break
        dump = text
    return _last_dump(dump)


def is_busy(frames: list[Frame]) -> bool:
    """Whether a worker does anything but wait for an index. `frames` are as `within_worker` returns them."""
    return len(frames) > 1 and "multiprocessing" not in frames[1].file


def fatal_stack(process_folder: Path) -> list[Frame]:
    """The stack of the last worker that a segfault, a bus error or an abort has ended. Empty if there is none."""
    with contextlib.suppress(OSError):
        text = (process_folder / FILE).read_text(errors="replace")
        _, is_fatal, rest = text.rpartition("Fatal Python error")
        if is_fatal:
            dump = rest.partition("\nWorker ")[0]
            return within_worker(_last_dump(dump))
    return []


def _last_dump(text: str) -> list[Frame]:
    """The main thread's stack, which faulthandler writes last. From Python 3.14 on, a native stack follows it."""
    text = text.replace("C stack trace (most recent call first):", "")
    last_thread = text.rpartition("(most recent call first):")[2]
    return parse_dump(f"Current thread 0x0:\n{last_thread}", None)


def within_worker(frames: list[Frame]) -> list[Frame]:
    """A worker's own frames. One that was forked still has the trainer's around them."""
    loops = [index for index, frame in enumerate(frames) if frame.function == "_worker_loop"]
    return frames[loops[-1] :] if loops else frames[:]


def _our_thread(pid: int, path: Path) -> int:
    """The id of our thread in a worker.

    0 for a process that is suspended, or that is no worker of this rank and would die of the signal.
    """
    with contextlib.suppress(OSError):
        if is_suspended(pid) or not _has_open(pid, path):
            return 0
        for task in Path(f"/proc/{pid}/task").iterdir():
            if _has_our_mask(task):
                return int(task.name)
    return 0


def _has_open(pid: int, path: Path) -> bool:
    open_files = map(os.path.realpath, Path(f"/proc/{pid}/fd").iterdir())
    return os.path.realpath(path) in open_files


def _has_our_mask(task: Path) -> bool:
    """Whether this thread is ours, which is the only one that takes _ASK_SIGNAL and blocks the next signal."""
    if not _ASK_SIGNAL:
        return False
    status = (task / "status").read_text(errors="replace")
    blocked = int(re.findall(r"SigBlk:\s*(\w+)", status)[0], 16)
    ask_bit = 1 << (_ASK_SIGNAL - 1)
    next_bit = ask_bit << 1
    return not blocked & ask_bit and bool(blocked & next_bit)


def _send(pid: int, number: int | None) -> bool:
    with contextlib.suppress(OSError):
        os.kill(pid, number or 0)
        return True
    return False


def _watch_file(path: Path, start: int) -> Iterator[str]:
    """Yield the file's text from `start` on, every 20 ms, for up to _PATIENCE seconds."""
    deadline = time.monotonic() + _PATIENCE
    while time.monotonic() < deadline:
        time.sleep(0.02)
        yield path.read_bytes()[start:].decode(errors="replace")
