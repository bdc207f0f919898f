"""Dynamo's failed guards in plain words, each with the advice that fits it."""

import re
from typing import NamedTuple


class Cause(NamedTuple):
    """Why code had to be compiled again, and what to do about it."""

    words: str
    """A clause, which is the same whenever the same thing has changed."""
    advice: str
    is_routine: bool = False
    """The cause occurs now and then in any job, as when the job evaluates."""


_PAD = "Pad to a few sizes, or let them vary: compile with dynamic=True, or call torch._dynamo.mark_dynamic."
_ONE_KIND = "Convert {name} to one form before the compiled call."
_MODES = "Each mode needs code of its own. If the job needs them all, raise torch._dynamo.config.cache_size_limit."
_AS_TENSOR = (
    "Dynamo takes a Python number for a constant. Keep {name} in a tensor, such as a buffer, and change that in "
    "place with fill_(). Or use it outside the compiled code."
)
_MAKE_ONCE = "Make {name} once, before the loop, or keep it out of the compiled code."
_NUMBER = r"-?(\d[\d.e+-]*|inf)"

# By a pattern of the failed guard's text. The first that matches counts.
_CAUSES = {
    r"tensor '(?P<name>.+)' size mismatch at index (?P<axis>\d+)": Cause(
        "the size of {name} changes in dimension {axis}",
        _PAD + " With dynamic=False, each size is compiled anew.",
    ),
    r"tensor '(?P<name>.+)' stride mismatch": Cause(
        "the memory layout of {name} changes", "Call contiguous() on {name} before the compiled call."
    ),
    r"tensor '(?P<name>.+)' rank mismatch": Cause(
        "the number of dimensions of {name} changes",
        _ONE_KIND,
    ),
    r"tensor '(?P<name>.+)' (?P<what>dtype|requires_grad) mismatch": Cause(
        "the {what} of {name} changes",
        _ONE_KIND,
    ),
    r"tensor '(?P<name>.+)' dispatch key set mismatch": Cause(
        "the device, autocast or inference mode of {name} changes", _MODES, is_routine=True
    ),
    r"GLOBAL_STATE changed: (?P<what>.+)": Cause("torch's {what} changes", _MODES, is_routine=True),
    r".*\.training\b": Cause(
        "the model changes between train and eval mode",
        _MODES,
        is_routine=True,
    ),
    r".*?(?P<name>[A-Za-z_][\w.\[\]']*)\.size\(\)\[(?P<axis>\d+)\]": Cause(
        "the code depends on the size of {name} in dimension {axis}",
        "Pad to a few sizes, or do not branch or loop on this size.",
    ),
    r"len\((?P<name>.+)\) == ": Cause(
        "the length of {name} changes",
        "Give {name} a fixed length, pass one tensor in its place, or fill it outside the compiled code.",
    ),
    r"___check_type_id\((?P<name>.+), \d+\)": Cause("the type of {name} changes", _ONE_KIND),
    r"___check_obj_id\((?P<name>.+), \d+\)": Cause(
        "{name} is another object each time",
        _MAKE_ONCE,
    ),
    r"Cache line invalidated because (?P<name>.+) got deallocated": Cause(
        "{name} is another object each time", _MAKE_ONCE
    ),
    r"BACKEND_MATCH": Cause(
        "the backend is another object each time",
        "Call torch.compile once, before the loop.",
    ),
    r".*param_groups\[\d+\]\['lr'\] == ": Cause(
        "the learning rate changes", "Give the optimizer its rate as a tensor, as in lr=torch.tensor(0.001)."
    ),
    rf"___stack\d+ == {_NUMBER}$": Cause(
        "a number that comes out of a graph break changes",
        "Keep that value in a tensor, and do not call item(), int() or float() on it in the compiled code.",
    ),
    rf"(?P<name>.+) == {_NUMBER}$": Cause("{name} changes", _AS_TENSOR),
    r"(?P<name>.+) (==|is) ": Cause(
        "{name} changes", "Each value is compiled anew. Use {name} outside the compiled code, or keep to a few values."
    ),
}
_SEE_LOGS = "Run with TORCH_LOGS=recompiles to see all that Dynamo has checked."
_OF_A_MODULE = re.compile(r"\._(?:modules|parameters|buffers)\['(\w+)'\]")
_ANY_NUMBER = re.compile(r"(?<![\w\[])\d[\d.]*")


def cause_of(guard: str) -> Cause:
    guard = _OF_A_MODULE.sub(r".\1", guard)
    for pattern, cause in _CAUSES.items():
        match = re.match(pattern, guard)
        if match:
            names = match.groupdict()
            words = cause.words.format(**names)
            advice = cause.advice.format(**names)
            return Cause(words, advice, cause.is_routine)
    if not guard:
        return Cause("a guard fails that Dynamo does not name", _SEE_LOGS)
    return Cause(f"the guard {_ANY_NUMBER.sub('N', guard)} fails", _SEE_LOGS)
