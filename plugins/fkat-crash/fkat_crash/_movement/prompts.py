"""Whether the job waits for a person: in a debugger, for a line of input, or between two cells of a notebook."""

import builtins
import dis
import os
import sys
import threading
from collections.abc import Mapping
from types import FrameType

from fkat_crash._movement.kernel import system_call

# A module and a function of it. Debuggers such as ipdb and torch.distributed's build on pdb.
_DEBUGGERS = {
    ("pdb", "interaction"),
    ("_pydevd_bundle.pydevd_frame", "do_wait_suspend"),
    ("pydevd", "do_wait_suspend"),
}
_CONSOLES = {
    ("_pyrepl.readline", "multiline_input"),
    ("IPython.terminal.interactiveshell", "prompt_for_code"),
    ("ipykernel.kernelbase", "_input_request"),
}
_KERNEL = ("ipykernel.kernelapp", "start")
_CELL = ("IPython.core.interactiveshell", "run_code")
_LOADS_A_GLOBAL = ("LOAD_GLOBAL", "LOAD_NAME")


def is_at_a_prompt(frames: Mapping[int, FrameType], training_thread: int) -> bool:
    """Whether the job waits for a person.

    Other threads count only in a debugger, as one may wait for a key all through a healthy run and a hang alike.
    """
    if any(_calls(frame) & _DEBUGGERS for frame in frames.values()):
        return True
    thread = training_thread
    if thread not in frames:
        thread = threading.main_thread().ident or 0
    if thread not in frames:
        return hasattr(sys, "ps1")  # the classic interactive interpreter waits outside all Python code
    calls = _calls(frames[thread])
    is_between_cells = _KERNEL in calls and _CELL not in calls
    if is_between_cells or calls & _CONSOLES:
        return True
    return _is_in_input(frames[thread]) or _reads_a_terminal(thread)


def _calls(frame: FrameType | None) -> set[tuple[str, str]]:
    calls = set()
    while frame is not None:
        module = dict.get(frame.f_globals, "__name__")
        if type(module) is str:
            calls.add((module, frame.f_code.co_name))
        frame = frame.f_back
    return calls


def _is_in_input(frame: FrameType) -> bool:
    """Whether the frame is in a call of `input`, which has no frame of its own, and under an IDE reads a pipe."""
    code = frame.f_code
    names = {name for name in code.co_names if _global(frame, name) is input}
    if not names:
        return False
    instructions = dis.get_instructions(code)
    begun = [instruction for instruction in instructions if instruction.offset <= frame.f_lasti]
    if not begun or "CALL" not in begun[-1].opname:
        return False
    loads = [instruction for instruction in begun if instruction.opname in _LOADS_A_GLOBAL]
    return any(load.argval in names and _start(load) == _start(begun[-1]) for load in loads)


def _global(frame: FrameType, name: str) -> object:
    return dict.get(frame.f_globals, name, vars(builtins).get(name))


def _start(instruction: dis.Instruction) -> object:
    """Where its expression begins in the source. A call begins with what it calls."""
    positions = instruction.positions
    return (positions.lineno, positions.col_offset) if positions else None


def _reads_a_terminal(thread: int) -> bool:
    """Whether the thread is blocked reading a terminal, as in `sys.stdin.readline` or `getpass`."""
    reading = system_call(threading.get_ident())  # our own call is `read`, whose number differs by CPU
    call = system_call(thread)
    if reading is None or call is None:
        return False
    return call.number == reading.number and os.isatty(call.first_argument)
