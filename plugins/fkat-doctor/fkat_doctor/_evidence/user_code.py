"""Finds lines of the user's code that no stack shows: where a setting is made, and where something is added to."""

import contextlib
import linecache
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from fkat_core import Frame, user_frame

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
    "optimizer": (r"\boptim\.[A-Z]\w+\(|\boptim=", r"def configure_optimizers\(", r"TrainingArguments\("),
    "forward": _MODEL,
    "backward": _MODEL,
}


def is_own(file: str) -> bool:
    return "-packages" not in file and user_frame([Frame(file, 1, "")]) is not None


def own_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """Innermost first."""
    while frame is not None:
        if is_own(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def own_modules() -> list[dict[str, Any]]:
    """Their globals."""
    tables = (vars(module) for module in list(sys.modules.values()) if type(module) is ModuleType)
    return [table for table in tables if isinstance(file := table.get("__file__"), str) and is_own(file)][:_MOST_FILES]


class UserCode:
    """Made on the training thread. It only says where: no finding rests on what a line looks like."""

    def __init__(self) -> None:
        self._running = [frame.f_code for frame in own_frames(sys._getframe())]
        self._found: dict[tuple[object, ...], Frame | None] = {}

    def setting(self, patterns: Sequence[str], rather_not: str = r"(?!)") -> Frame | None:
        """The first line that matches the first pattern that any line matches."""
        if (key := (*patterns, rather_not)) not in self._found:
            imported = filter(None, (table.get("__file__") for table in own_modules()))  # the script's goes at its end
            files = dict.fromkeys([*(code.co_filename for code in self._running), *imported])
            self._found[key] = None
            for pattern in patterns:
                if lines := [line for file in files for line in _matching(file, pattern)]:
                    self._found[key] = min(lines, key=lambda line: bool(re.search(rather_not, line.source)))
                    break
        return self._found[key]

    def line_that_adds_to(self, names: Sequence[str]) -> Frame | None:
        """`names` lead from a variable to the thing that grows, as in `self`, `metric`, `preds`."""
        if (key := tuple(names)) not in self._found:
            self._found[key] = self._adding_line(names)
        return self._found[key]

    def _adding_line(self, names: Sequence[str]) -> Frame | None:
        words = [rf"\b{re.escape(name)}\b" for name in names if name.isidentifier() and name != "self"]
        inside = r"(\[.*\])*"
        adding = rf"{inside}(\s*\+=|\.(append|appendleft|extend|add|update|insert|put|push|setdefault)\w*\()"
        patterns = [
            *(rf"{word}({adding}|\[.*\]\s*=[^=])" for word in words),
            *(rf"{word}[^=(]*=[^=].*{word}" for word in words[-1:]),
            *(rf"{word}\(" for word in reversed(words)),
        ]
        codes = _nested([*self._running, *_defined(own_modules())])
        named = (code for code in codes if not _names_in(code).isdisjoint(names))
        sources = [(code, line, line.source) for code in named for line in _lines_of(code)]
        for pattern in patterns:
            if lines := [(code, line) for code, line, source in sources if re.search(pattern, source)]:
                return max(lines, key=lambda found: found[1].line in _lines_that_have_run(found[0]))[1]
        return None


def _matching(file: str, pattern: str) -> Iterator[Frame]:
    lines, search = linecache.getlines(file), re.compile(pattern).search
    for number, text in enumerate(lines, 1):
        if search(text.partition("#")[0]) and not text.lstrip().startswith(('"""', "import ", "from ")):
            yield Frame(file, number, _function_at(lines, number))


def _function_at(lines: Sequence[str], number: int) -> str:
    depth = len(lines[number - 1])
    for text in reversed(lines[:number]):
        if text.strip() and (indent := len(text) - len(text.lstrip())) < depth:
            if definition := _DEFINITION.match(text):
                return definition[2]
            depth = indent
    return "<module>"


def _defined(modules: Iterable[dict[str, Any]]) -> Iterator[CodeType]:
    for table in modules:
        classes = [value for value in list(table.values()) if issubclass(type(value), type)]
        for value in [*table.values(), *(member for owner in classes for member in list(vars(owner).values()))]:
            while type(value) is FunctionType:
                if is_own(value.__code__.co_filename):
                    yield value.__code__
                value = vars(value).get("__wrapped__")


def _nested(codes: Iterable[CodeType]) -> Iterator[CodeType]:
    for code in codes:
        yield code
        yield from _nested(constant for constant in code.co_consts if isinstance(constant, CodeType))


def _names_in(code: CodeType) -> set[str]:
    return {*code.co_names, *code.co_varnames, *code.co_freevars, *code.co_cellvars}


def _lines_of(code: CodeType) -> list[Frame]:
    numbers = sorted({line for _, _, line in code.co_lines() if line} - {code.co_firstlineno})
    return [Frame(code.co_filename, number, code.co_name) for number in numbers]


def _lines_that_have_run(code: CodeType) -> set[int | None]:
    """Instructions keep counters and caches beside them, which differ from a fresh copy's once they have run often."""
    with contextlib.suppress(AttributeError):
        used, fresh, plain = code._co_code_adaptive, code.replace()._co_code_adaptive, code.co_code  # type: ignore[attr-defined]
        return {
            line
            for start, end, line in code.co_lines()
            if any(not plain[at] and used[at : at + 2] != fresh[at : at + 2] for at in range(start, end, 2))
        }
    return set()
