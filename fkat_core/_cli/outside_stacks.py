"""`fkat stacks --pid`: where a process and its children are, though they were started without fkat."""

import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import attrs

from fkat_core._store.reader import RunFolderError
from fkat_core._system.data_workers import WorkerStack, is_busy, within_worker
from fkat_core._system.processes import descendants, is_alive, parent_of
from fkat_core._system.py_spy import Thread, Unreadable, find_py_spy, threads_of
from fkat_core._system.stacks import Frame, format_stack, user_frame
from fkat_core._text.messages import name_ranks, printable, say
from fkat_core._text.secrets import declare_secrets_of

_AT_ONCE = 8
_HELPERS = (
    "multiprocessing/resource_tracker.py",
    "multiprocessing/forkserver.py",
    "compile_worker/subproc_pool.py",
)

Variables = dict[str, str]


@attrs.define
class _Seen:
    """A Python process, with its main thread's `frames`."""

    pid: int
    rank: int | None = None
    frames: list[Frame] = attrs.field(factory=list)
    other_threads: list[Thread] = attrs.field(factory=list)
    """Its other threads that are in the user's code."""
    workers: list[WorkerStack] = attrs.field(factory=list)
    """Its DataLoader workers that are busy."""
    problem: str | None = None

    @property
    def is_worker(self) -> bool:
        files = (frame.file for frame in self.frames if frame.function == "_worker_loop")
        return any(file.endswith("worker.py") for file in files)

    @property
    def is_helper(self) -> bool:
        """Whether it is a library's helper that only waits for orders, such as a fork server.

        A process that such a helper has forked has the same frames, and multiprocessing's `_bootstrap` as well.
        """
        is_started = any(frame.function == "_bootstrap" for frame in self.frames)
        return not is_started and any(frame.file.endswith(_HELPERS) for frame in self.frames)

    @property
    def whereabouts(self) -> object:
        """A key that is equal for processes whose threads and workers have the same stacks."""
        threads = frozenset(tuple(thread.frames) for thread in self.other_threads)
        workers = frozenset(tuple(worker.frames) for worker in self.workers)
        return tuple(self.frames), threads, workers


def show_stacks(pid: int) -> int:
    py_spy = find_py_spy()
    if py_spy is None or sys.platform != "linux":
        advice = "Install py-spy, or fkat-doctor, which brings it."
        raise RunFolderError(f"--pid needs Linux and py-spy. {advice}")
    if not is_alive(pid):
        raise RunFolderError(f"there is no process {pid} on this machine.")

    seen = _look_at_family(py_spy, pid)
    for process in seen:
        _declare_its_secrets(process.pid)
    shown = _with_their_workers([process for process in seen if process.frames])
    _find_ranks(shown)
    groups = _group_alike(shown.values())
    for group in groups:
        print(printable("".join(_text(group))))

    unread = [process for process in seen if process.problem]
    if unread:
        more = f" and {len(unread) - 1} more" if len(unread) > 1 else ""
        say(f"cannot read process {unread[0].pid}{more}: {unread[0].problem}")
    elif not groups:
        raise RunFolderError(f"neither process {pid} nor any of its children runs Python.")
    return 0 if groups else 1


def _group_alike(processes: Iterable[_Seen]) -> list[list[_Seen]]:
    """Group the processes by their stacks. Ranks come first, smallest group first, as the odd one out is suspect."""
    groups = defaultdict(list)
    for process in processes:
        groups[process.whereabouts].append(process)
    return sorted(groups.values(), key=lambda group: (group[0].rank is None, len(group)))


def _look_at_family(py_spy: str, pid: int) -> list[_Seen]:
    family = (pid, *descendants(pid))
    pids = [member for member in family if member != os.getpid() and is_alive(member)]
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        return list(pool.map(lambda member: _look_at(py_spy, member), pids))


def _look_at(py_spy: str, pid: int) -> _Seen:
    try:
        threads = [thread for thread in threads_of(py_spy, pid) if thread.frames]
    except Unreadable as problem:
        return _Seen(pid, problem=str(problem))
    if not threads:
        return _Seen(pid)
    main = next((thread for thread in threads if thread.is_main), threads[-1])
    others = [thread for thread in threads if thread is not main and user_frame(thread.frames)]
    return _Seen(pid, frames=main.frames, other_threads=others)


def _with_their_workers(seen: list[_Seen]) -> dict[int, _Seen]:
    """The processes to show, by id. A DataLoader worker goes to the one that it loads for, if that is among them."""
    workers = [process for process in seen if process.is_worker]
    others = [process for process in seen if not process.is_worker]
    shown = {process.pid: process for process in others if not process.is_helper}
    for worker in workers:
        owner = parent_of(worker.pid)
        if owner not in shown:  # a fork server may stand between them
            owner = parent_of(owner)
        if owner not in shown:
            shown[worker.pid] = worker
            continue
        frames = within_worker(worker.frames)
        if is_busy(frames):
            shown[owner].workers.append(WorkerStack(worker.pid, frames))
    return shown


def _find_ranks(processes: dict[int, _Seen]) -> None:
    variables = {pid: _environment(pid) for pid in processes}
    parents = {pid: parent_of(pid) for pid in processes}
    for pid, process in processes.items():
        of_parent = variables.get(parents[pid], {})
        of_children = [variables[child] for child in processes if parents[child] == pid]
        process.rank = _rank(variables[pid], of_parent, of_children)


def _rank(own: Variables, of_parent: Variables, of_children: list[Variables]) -> int | None:
    """A process's rank, by the variables that it was started with and has not merely inherited."""

    def told(name: str) -> int | None:
        value = own.get(name, "")
        return int(value) if value.isdecimal() and value != of_parent.get(name) else None

    if "RANK" in own:
        return told("RANK")
    # Lightning's first rank starts the others of its node, and gives them only their local ranks.
    is_first_node = own.get("NODE_RANK", own.get("GROUP_RANK", "0")) == "0"
    if "LOCAL_RANK" in own:
        return told("LOCAL_RANK") if is_first_node else None
    if any(child.get("LOCAL_RANK") == "1" and "RANK" not in child for child in of_children):
        return 0 if is_first_node else None
    if of_children:  # a scheduler's task may be a launcher
        return None
    return told("OMPI_COMM_WORLD_RANK" if "OMPI_COMM_WORLD_RANK" in own else "SLURM_PROCID")


def _text(group: list[_Seen]) -> Iterator[str]:
    first = group[0]
    pids = ", ".join(str(process.pid) for process in group)
    heading = f"processes {pids}" if len(group) > 1 else f"process {pids}"
    ranks = [process.rank for process in group if process.rank is not None]
    if len(ranks) == len(group):
        heading = f"{name_ranks(sorted(ranks))}, {heading}"
    yield f"{heading.capitalize()} (innermost call last):\n{format_stack(first.frames)}"

    distinct_threads = {tuple(thread.frames): thread for thread in first.other_threads}
    for thread in distinct_threads.values():
        yield f"In its thread {thread.name}:\n{format_stack(thread.frames)}"
    distinct_workers = {tuple(worker.frames): worker for worker in first.workers}
    for worker in distinct_workers.values():
        yield worker.text


def _declare_its_secrets(pid: int) -> None:
    """Hide the secrets in a process's command line and environment, as its source lines are shown."""
    declare_secrets_of(_words(pid, "cmdline"), _environment(pid).items())


def _environment(pid: int) -> Variables:
    assignments = (word.partition("=") for word in _words(pid, "environ"))
    return {name: value for name, _, value in assignments}


def _words(pid: int, file: str) -> list[str]:
    try:
        return os.fsdecode(Path(f"/proc/{pid}/{file}").read_bytes()).split("\0")
    except OSError:
        return []
