"""Which threads a thread waits for: those that can get at the future, queue, lock or flag that it waits on."""

import dis
import queue
import sys
import threading
import time
from collections import deque
from collections.abc import Container, Iterable, Iterator, Mapping
from types import FrameType, FunctionType
from typing import Any, NamedTuple

from fkat_crash._movement.kernel import Clocks
from fkat_torch.flow import loop_around, outwards
from fkat_torch.objects import Member, Path, is_a, members, reachable
from fkat_torch.variables import variables_of

# Futures, events, semaphores and most queues wait on a condition of their own.
_MEANS_OF_WAITING = (
    threading.Condition,
    threading.Thread,
    type(threading.Lock()),
    type(threading.RLock()),
    queue.SimpleQueue,
)
_EVENT_LOOP = ("asyncio.events", "AbstractEventLoop")
_MAY_BE_POLLED = (list, dict, set, deque)
# Threads share these whether or not one waits for the other.
_DEAD_ENDS = (
    ("torch.nn", "Module"),
    ("torch.optim", "Optimizer"),
    ("torch", "Tensor"),
    ("logging", "Logger"),
)
_SETS_A_FLAG = ("STORE_GLOBAL", "STORE_ATTR", "STORE_DEREF")
_MOST_OBJECTS = 3000
_MOST_MEMBERS = 100
_WAITS_ARE_KEPT = 1.0  # seconds, as finding them takes milliseconds


class TrainingThreads:
    """The training thread and those that it waits for, followed from look to look."""

    def __init__(self) -> None:
        self.training_thread = 0
        self._clocks = Clocks()
        self._have_woken: set[int] = set()
        self._members: set[int] = set()
        self._known_until = 0.0

    def look(self, frames: Mapping[int, FrameType], training_thread: int) -> None:
        self.training_thread = training_thread
        self._clocks.read_threads()
        self._have_woken = (self._have_woken & frames.keys()) | self.awake(frames)

    def awake(self, frames: Mapping[int, FrameType]) -> set[int]:
        """Of all these threads, those that may have run lately."""
        return set(filter(self._clocks.may_have_run, frames))

    def members(self, frames: Mapping[int, FrameType]) -> set[int]:
        if self.training_thread not in frames:
            return set(frames)
        if time.monotonic() > self._known_until:
            self._members = awaited_by(self.training_thread, frames, may_poll=self._have_woken)
            self._known_until = time.monotonic() + _WAITS_ARE_KEPT
        return self._members


class _Links(NamedTuple):
    """What may tie one thread to another."""

    objects: set[int]
    """The ids of the objects that a thread waits on, or can reach."""
    names: set[str]
    """The names of flags, which one thread reads and another sets."""

    def meet(self, other: "_Links") -> bool:
        return bool(self.objects & other.objects or self.names & other.names)


def awaited_by(thread: int, frames: Mapping[int, FrameType], may_poll: Container[int]) -> set[int]:
    """The thread itself, those that it waits for, and those that they wait for.

    `may_poll` has the threads that wake now and then, as only those can be waiting by polling. A thread that native
    code has started, as autograd does for each GPU, is always included.
    """
    threads = threading.enumerate()
    in_python = {known.ident for known in threads if type(known).__name__ != "_DummyThread"}
    found = {thread} | (frames.keys() - in_python)
    others = {other: _within_reach(frame) for other, frame in frames.items() if other not in found}
    waiting = [thread]
    while waiting and others:
        waiter = waiting.pop()
        wait = _waited_on(frames[waiter], waiter in may_poll)
        awaited = [other for other, links in others.items() if links.meet(wait)]
        for other in awaited:
            del others[other]
            found.add(other)
            waiting.append(other)
    return found


def _waited_on(innermost: FrameType, may_poll: bool) -> _Links:
    """What a thread waits on: the locks and queues that its line names or, failing that, what its loop may poll."""
    for frame in outwards(innermost):
        means = _means_of_waiting(values_named(frame, names_on_the_line(frame)))
        if means:
            return _Links(means, set())
        if not (may_poll or _is_pythons(frame)):
            break
        loop = loop_around(frame.f_code, frame.f_lasti)
        if loop:
            instructions = dis.get_instructions(frame.f_code)
            in_loop = [instruction for instruction in instructions if instruction.offset in loop]
            names = _names_in(in_loop)
            values = values_named(frame, names)
            polled = {id(value) for value in values if is_a(value, _MAY_BE_POLLED)}
            return _Links(_means_of_waiting(values) | polled, names)
    return _Links(set(), set())


def _within_reach(innermost: FrameType) -> _Links:
    """All that a thread could fill, release or set."""
    values = []
    flags = set()
    for frame in outwards(innermost):
        code = frame.f_code
        names = {*code.co_names, *code.co_varnames, *code.co_cellvars, *code.co_freevars}
        values += values_named(frame, names)
        if not _is_pythons(frame):
            instructions = dis.get_instructions(code)
            flags |= _names_in(store for store in instructions if store.opname in _SETS_A_FLAG)
    return _Links(set(map(id, _reached_from(values))), flags)


def names_on_the_line(frame: FrameType) -> set[str]:
    """The names of the variables and attributes on the frame's current line."""
    line = frame.f_lineno
    return _names_in(
        instruction
        for instruction in dis.get_instructions(frame.f_code)
        if instruction.positions and instruction.positions.lineno == line
    )


def _names_in(instructions: Iterable[dis.Instruction]) -> set[str]:
    names: set[str] = set()
    for instruction in instructions:
        argument = instruction.argval
        if instruction.opcode not in dis.hasconst:
            arguments = argument if type(argument) is tuple else (argument,)  # 3.13 joins two
            names.update(name for name in arguments if type(name) is str)
    return names


def values_named(frame: FrameType, names: set[str]) -> list[Any]:
    variables = variables_of(frame)
    # A library's globals, such as its list of all threads, are shared by everything that uses it.
    module = {} if _is_pythons(frame) else frame.f_globals
    return [variables.get(name, dict.get(module, name)) for name in names]


def _means_of_waiting(values: list[Any]) -> set[int]:
    kinds = (*_MEANS_OF_WAITING, *_imported([_EVENT_LOOP]))
    return {id(value) for value in _reached_from(values) if is_a(value, kinds)}


def _reached_from(values: list[Any]) -> Iterator[Any]:
    dead_ends = _imported(_DEAD_ENDS)

    def members_of(path: Path, value: Any) -> list[Member]:
        if is_a(value, dead_ends):
            return []
        held = members(value, _MOST_MEMBERS)
        if type(value) is FunctionType and not _is_in_python(value.__module__):
            held += [(name, dict.get(value.__globals__, name)) for name in value.__code__.co_names]
        return held

    for _, value in reachable([((), value) for value in values], members_of, _MOST_OBJECTS):
        if not is_a(value, dead_ends):
            yield value


def _imported(classes: Iterable[tuple[str, str]]) -> tuple[type, ...]:
    found = [getattr(sys.modules.get(module), name, None) for module, name in classes]
    return tuple(kind for kind in found if kind is not None)


def _is_pythons(frame: FrameType) -> bool:
    return _is_in_python(dict.get(frame.f_globals, "__name__"))


def _is_in_python(module: object) -> bool:
    return type(module) is str and module.partition(".")[0] in sys.stdlib_module_names
