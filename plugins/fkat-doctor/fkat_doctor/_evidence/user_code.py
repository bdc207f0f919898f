"""Finds lines of the user's code that no stack shows, such as where a setting is made."""

import functools
import inspect
import linecache
import re
import sys
from collections.abc import Iterator, Sequence
from itertools import islice
from types import FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from fkat_core import Frame, user_frame
from fkat_core.toolkit import own_modules

_MOST_FILES = 200
_DEFINITION = re.compile(r"(\s*)(?:async )?def (\w+)")

# What steers an activity that a trainer carries out with none of the user's code, the most telling first.
_LOADER = (r"\b(dataloader_)?num_workers=", r"\bDataLoader\(", r"\btrain_dataset=")
_MODEL = (r"def (training_step|compute_loss)\(", r"def forward\(")
SETTINGS: dict[str, tuple[str, ...]] = {
    "input": _LOADER,
    "epoch_start": (r"\b(dataloader_)?persistent_workers=", *_LOADER),
    "validation": (
        r"\b(val_check_interval|eval_steps)\W{0,2}\s*[=:]",
        r"\b(check_val_every_n_epoch|eval(uation)?_strategy)\W{0,2}\s*[=:]",
        r"def validation_step\(|\beval_dataset=",
    ),
    "checkpoint": (
        r"\b(every_n_train_steps|train_time_interval|every_n_epochs|save_steps)\W{0,2}\s*[=:]",
        r"\bModelCheckpoint\(|\bsave_strategy=",
    ),
    "logging": (r"\b(log_every_n_steps|logging_steps|logger|report_to)=",),
    "compile": (r"\btorch\.compile\b|\btorch_compile=",),
    "optimizer": (
        r"\boptim\.[A-Z]\w+\(|\boptim=",
        r"def configure_optimizers\(",
        r"TrainingArguments\(",
    ),
    "forward": _MODEL,
    "backward": _MODEL,
}


def is_own(file: str) -> bool:
    return "-packages" not in file and user_frame([Frame(file, 1, "")]) is not None


def own_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """The frames of the user's code from this one outwards."""
    while frame is not None:
        if is_own(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def own_namespaces() -> list[dict[str, Any]]:
    """Return the globals of the user's modules. Lazy modules are skipped, as reading one would load it."""
    modules = map(sys.modules.get, islice(own_modules(), _MOST_FILES))
    return [vars(module) for module in modules if type(module) is ModuleType]


class _Method(NamedTuple):
    """Where one of the model's methods stands in the user's code."""

    file: str
    lines: range


class UserCode:
    """Searches the user's files for the line of a setting. Make it on the training thread.

    It only says where: no finding rests on what a line looks like.
    """

    def __init__(self, model: object) -> None:
        self._running = [frame.f_code.co_filename for frame in own_frames(sys._getframe())]
        self._methods = tuple(_own_methods(type(model)))
        self._found: dict[tuple[object, ...], Frame | None] = {}

    def setting(self, patterns: Sequence[str], rather_not: str = r"(?!)") -> Frame | None:
        """Return a line of the user's that matches the earliest of the patterns that has any match, or None.

        Lines in the model's methods are preferred, as a project may define other models too.
        A line that also matches `rather_not` is chosen only if that pattern matches no other.
        """
        key = (*patterns, rather_not)
        if key not in self._found:
            self._found[key] = _search(self._files(), self._methods, tuple(patterns), rather_not)
        return self._found[key]

    def _files(self) -> tuple[str, ...]:
        loaded = islice(own_modules().values(), _MOST_FILES)
        of_the_model = [method.file for method in self._methods]
        return tuple(dict.fromkeys([*self._running, *loaded, *of_the_model]))


def _own_methods(model_class: type) -> Iterator[_Method]:
    """Yield the class's methods that are in the user's code. A subclass's come before those that it overrides."""
    for owner in model_class.__mro__:
        for member in vars(owner).values():
            function = inspect.unwrap(member) if type(member) is FunctionType else None
            if type(function) is FunctionType and is_own(function.__code__.co_filename):
                code = function.__code__
                last_line = max(line or 0 for _, _, line in code.co_lines())
                yield _Method(code.co_filename, range(code.co_firstlineno, last_line + 1))


@functools.lru_cache(maxsize=64)  # the trials of a sweep ask the same of the same files
def _search(
    files: tuple[str, ...],
    methods: tuple[_Method, ...],
    patterns: tuple[str, ...],
    rather_not: str,
) -> Frame | None:
    def rank(line: Frame) -> tuple[bool, int]:
        is_unwanted = re.search(rather_not, line.source) is not None
        for index, method in enumerate(methods):
            if line.file == method.file and line.line in method.lines:
                return is_unwanted, index
        return is_unwanted, len(methods)

    for pattern in patterns:
        lines = [line for file in files for line in _matching(file, pattern)]
        if lines:
            return min(lines, key=rank)
    return None


def _matching(file: str, pattern: str) -> Iterator[Frame]:
    lines = linecache.getlines(file)
    search = re.compile(pattern).search
    for number, text in enumerate(lines, 1):
        code = text.partition("#")[0]
        if search(code) and not text.lstrip().startswith(('"""', "import ", "from ")):
            yield Frame(file, number, _function_at(lines, number))


def _function_at(lines: Sequence[str], number: int) -> str:
    depth = len(lines[number - 1])
    for text in reversed(lines[:number]):
        indent = len(text) - len(text.lstrip())
        if text.strip() and indent < depth:
            definition = _DEFINITION.match(text)
            if definition:
                return definition[2]
            depth = indent
    return "<module>"
