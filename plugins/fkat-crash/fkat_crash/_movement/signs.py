"""Signs that a job is at work, which a loop that spins or polls does not give.

Each is read from another thread. Nothing is hooked or patched, so the job runs and compiles as it would unobserved.
"""

import sys
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from types import CodeType, FrameType
from typing import Any

from fkat_core import frames_of
from fkat_crash._movement.waits import names_on_the_line, values_named
from fkat_torch.flow import outwards
from fkat_torch.objects import Member, Path, members, reachable

# Every call of a module, every call of compiled code and every backward pass goes through one of these.
_WAYS_INTO_A_MODEL = (
    ("torch.nn.modules.module", "Module._wrapped_call_impl"),
    ("torch._dynamo.eval_frame", "_TorchDynamoContext.__call__"),
    ("torch.autograd.graph", "_engine_run_backward"),
)
_RECENT_LOOKS = 40
_CHANGES_IN_USE = 3  # one stray reference, taken and given up again, makes two
_NEW_IN_A_ROW = 8
_TABLES_OF_A_MODULE = ("_parameters", "_modules")
_MOST_MEMBERS = 100


class ModelCalls:
    """Notices each call of a model on any thread, however short and rare.

    CPython keeps counters among a function's instructions, to decide when to specialise them. Those of an instruction
    that it cannot specialise count for ever, so a function has run if its live bytecode has changed.
    """

    def __init__(self) -> None:
        self._bytecode: dict[CodeType, bytes] = {}

    def has_moved(self) -> bool:
        before = self._bytecode
        self._bytecode = {code: code._co_code_adaptive for code in _ways_into_a_model()}  # type: ignore[attr-defined]
        return any(self._bytecode.get(code) != bytecode for code, bytecode in before.items())


class WeightsInUse:
    """Notices a model that is plain functions, as an operator holds a reference to each weight that it works on."""

    def __init__(self) -> None:
        self._references: list[int] | None = None
        self._changes: deque[bool] = deque(maxlen=_RECENT_LOOKS)

    def has_moved(self, optimizers: Sequence[Any]) -> bool:
        before = self._references
        self._references = [sys.getrefcount(weight) for weight in _weights(optimizers)]
        has_changed = before not in (None, self._references)
        self._changes.append(has_changed)
        return has_changed and sum(self._changes) >= _CHANGES_IN_USE


class NewStacks:
    """Notices a thread that keeps getting to stacks not seen before, as in an export. A loop soon repeats itself."""

    def __init__(self) -> None:
        self._seen: set[int] = set()
        self._new_in_a_row: dict[int, int] = defaultdict(int)

    def has_moved(self, frames: Mapping[int, FrameType]) -> bool:
        for thread, frame in frames.items():
            stack = hash(tuple(frames_of(frame)))
            if stack in self._seen:
                self._new_in_a_row[thread] = 0
            else:
                self._new_in_a_row[thread] += 1
            self._seen.add(stack)
        return any(self._new_in_a_row[thread] >= _NEW_IN_A_ROW for thread in frames)


def is_in_a_new_call(innermost: FrameType) -> bool:
    """Whether this stack is in a call of a model that no earlier look has seen. A stuck thread stays in the same one.

    Keeping the call's frame would keep its tensors alive, so the frame is marked by clearing `f_trace_lines`. A tracer
    then skips its lines, which are torch's few that lead to the model.
    """
    entrances = set(map(id, _ways_into_a_model()))
    for frame in outwards(innermost):
        if id(frame.f_code) in entrances:
            is_new = frame.f_trace_lines
            frame.f_trace_lines = False
            return is_new
    return False


def works_on_weights(frame: FrameType, optimizers: Sequence[Any]) -> bool:
    """Whether the frame's line names one of the weights, as in `x @ weights[0]` or `x @ model.head.weight`."""
    weights = set(map(id, _weights(optimizers)))
    names = names_on_the_line(frame) if weights else set()
    in_a_table = {f'["{name}"]' for name in names}
    followed = {*names, *_TABLES_OF_A_MODULE}

    def is_named_or_numbered(subscript: str) -> bool:
        return subscript in in_a_table or subscript[2:-2].isdecimal()

    def named_members(path: Path, value: Any) -> list[Member]:
        found = members(value, _MOST_MEMBERS)
        if path and path[-1] in _TABLES_OF_A_MODULE:
            return [(name, member) for name, member in found if is_named_or_numbered(name)]
        return [(name, member) for name, member in found if name in followed or "[" in name]

    roots = [((), value) for value in values_named(frame, names)]
    return any(id(value) in weights for _, value in reachable(roots, named_members))


def _ways_into_a_model() -> Iterator[CodeType]:
    """The code of each of `_WAYS_INTO_A_MODEL` that the job has imported, and of the functions defined in it."""
    for module, path in _WAYS_INTO_A_MODEL:
        found: Any = sys.modules.get(module)
        for name in (*path.split("."), "__code__"):
            found = getattr(found, name, None)
        if found is not None:
            yield found
            yield from (constant for constant in found.co_consts if isinstance(constant, CodeType))


def _weights(optimizers: Sequence[Any]) -> list[Any]:
    if not optimizers:  # the job may be without torch, or in the middle of importing it
        return []
    from fkat_torch import models

    weights = [weight for optimizer in optimizers for weight in models.optimized_by(optimizer)]
    return models.first_and_last(weights)
