"""Finds the lines of the user's code that no stack shows, such as the one that adds to a list."""

import re
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from fkat_core import Frame
from fkat_doctor._evidence.user_code import is_own, own_frames, own_namespaces
from fkat_doctor._memory.looking.bounds import is_bounded
from fkat_torch.objects import Path

_ADDS = r"(\[.*\])*(\s*\+=|\.(append|appendleft|extend|add|update|insert|put|push|setdefault)\w*\()"
_SETS_AN_ITEM = r"\[.*\]\s*=[^=]"
_CODE_UNIT = 2  # the bytes of an instruction, or of one entry of its cache


class Adding(NamedTuple):
    """The line that adds to a growing container."""

    line: Frame
    is_bounded: bool
    """Whether the user's code limits the length, or adds only what is missing, as a cache does."""


class OwnCode:
    """Searches the source of the user's functions.

    Create it on the training thread, whose stack has the functions that cannot be reached from any module.
    """

    def __init__(self) -> None:
        self._running = [frame.f_code for frame in own_frames(sys._getframe())]
        self._adding: dict[Path, Adding | None] = {}

    def first_match(self, *patterns: str) -> Frame | None:
        """The first line that matches the first pattern that any line matches."""
        lines: list[Frame] = []
        for code in self._codes():
            lines += _lines_of(code)
        for pattern in patterns:
            for line in lines:
                if re.search(pattern, _code_of(line)):
                    return line
        return None

    def likeliest_match(self, pattern: str, undone_by: str) -> Frame | None:
        """The best line that matches `pattern`, or None.

        A line in a function with no match for `undone_by` is preferred, and after that a line that has run often.
        """
        merits: list[tuple[Frame, tuple[bool, bool]]] = []
        for code in self._codes():
            lines = _lines_of(code)
            matches = [line for line in lines if re.search(pattern, _code_of(line))]
            if not matches:
                continue
            is_undone = any(re.search(undone_by, _code_of(line)) for line in lines)
            run_often = _lines_run_often(code)
            for line in matches:
                merits.append((line, (not is_undone, line.line in run_often)))
        if not merits:
            return None
        best, _ = max(merits, key=lambda entry: entry[1])
        return best

    def adding_to(self, path: Path) -> Adding | None:
        """The line that adds to what `path` leads to, or None. A path is like `("self", "metric", "preds")`."""
        if path not in self._adding:
            self._adding[path] = self._find_adding(path)
        return self._adding[path]

    def _find_adding(self, path: Path) -> Adding | None:
        names = [name for name in path if name.isidentifier() and name != "self"]
        codes = [code for code in self._codes() if not _names_in(code).isdisjoint(path)]
        sources: list[tuple[CodeType, Frame, str]] = []
        for code in codes:
            sources += [(code, line, _code_of(line)) for line in _lines_of(code)]
        for pattern in _ways_of_adding(names):
            matches = [(code, line) for code, line, source in sources if re.search(pattern, source)]
            if matches:
                line = _first_run_often(matches)
                files = {code.co_filename for code in codes}
                return Adding(line, is_bounded(names[-1], line, files))
        return None

    def _codes(self) -> Iterator[CodeType]:
        return _with_nested([*self._running, *_defined_in(own_namespaces())])


def _ways_of_adding(names: list[str]) -> list[str]:
    """Patterns of a line that adds to something with one of these names, the most telling first."""
    words = [rf"\b{re.escape(name)}\b" for name in names]
    in_place = [rf"{word}({_ADDS}|{_SETS_AN_ITEM})" for word in words]
    rebuilt_from_itself = [rf"{word}[^=(]*=[^=].*{word}" for word in words[-1:]]
    called = [rf"{word}\(" for word in reversed(words)]
    return in_place + rebuilt_from_itself + called


def _first_run_often(lines: list[tuple[CodeType, Frame]]) -> Frame:
    """The first of these lines that has run often, or else the first of all."""
    for code, line in lines:
        if line.line in _lines_run_often(code):
            return line
    _, first = lines[0]
    return first


def _code_of(line: Frame) -> str:
    return line.source.partition("#")[0]


def _defined_in(modules: Iterable[dict[str, Any]]) -> Iterator[CodeType]:
    for namespace in modules:
        values = list(namespace.values())
        classes = [value for value in values if issubclass(type(value), type)]
        for owner in classes:
            values += list(vars(owner).values())
        for value in values:
            while type(value) is FunctionType:
                if is_own(value.__code__.co_filename):
                    yield value.__code__
                value = vars(value).get("__wrapped__")


def _with_nested(codes: Iterable[CodeType]) -> Iterator[CodeType]:
    for code in codes:
        yield code
        nested = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        yield from _with_nested(nested)


def _names_in(code: CodeType) -> set[str]:
    return {*code.co_names, *code.co_varnames, *code.co_freevars, *code.co_cellvars}


def _lines_of(code: CodeType) -> list[Frame]:
    numbers = sorted({line for _, _, line in code.co_lines() if line} - {code.co_firstlineno})
    return [Frame(code.co_filename, number, code.co_name) for number in numbers]


def _lines_run_often(code: CodeType) -> set[int | None]:
    """The numbers of the lines that CPython has warmed up, or none if it does not show its working copy of the code.

    Instructions keep counters and caches beside them, which differ from a fresh copy's once they have run often.
    """
    if not hasattr(code, "_co_code_adaptive"):
        return set()
    used = code._co_code_adaptive
    fresh = code.replace()._co_code_adaptive  # type: ignore[attr-defined]
    plain = code.co_code  # in which the caches are zeros
    run_often = set()
    for start, end, line in code.co_lines():
        caches = (at for at in range(start, end, _CODE_UNIT) if not plain[at])
        if any(used[at : at + _CODE_UNIT] != fresh[at : at + _CODE_UNIT] for at in caches):
            run_often.add(line)
    return run_often
