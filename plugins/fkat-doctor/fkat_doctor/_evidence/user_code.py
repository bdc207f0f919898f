"""Finds lines of the user's code that no stack shows, such as where a setting is made."""

import functools
import linecache
import re
import sys
from collections.abc import Iterator, Sequence
from types import FrameType, ModuleType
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


def own_modules() -> list[dict[str, Any]]:
    """The globals of each of the user's modules."""
    loaded = sys.modules.copy()
    names = _own_module_names(tuple(map(id, loaded.values())))
    return [vars(loaded[name]) for name in names if name in loaded]


@functools.lru_cache(maxsize=1)
def _own_module_names(_ids_of_all: tuple[int, ...]) -> list[str]:
    """A job has thousands of modules, so they are gone through again only after an import."""
    found = []
    for name, module in sys.modules.copy().items():
        if type(module) is not ModuleType:
            continue
        file = vars(module).get("__file__")
        if isinstance(file, str) and is_own(file):
            found.append(name)
    return found[:_MOST_FILES]


class UserCode:
    """Searches the user's files for the line of a setting. Make it on the training thread.

    It only says where: no finding rests on what a line looks like.
    """

    def __init__(self) -> None:
        self._running = [frame.f_code for frame in own_frames(sys._getframe())]
        self._found: dict[tuple[object, ...], Frame | None] = {}

    def setting(self, patterns: Sequence[str], rather_not: str = r"(?!)") -> Frame | None:
        """The first line that matches the first pattern that any line matches.

        A line that also matches `rather_not` is chosen only if there is no other.
        """
        key = (*patterns, rather_not)
        if key not in self._found:
            self._found[key] = _search(self._files(), tuple(patterns), rather_not)
        return self._found[key]

    def _files(self) -> tuple[str, ...]:
        files = [code.co_filename for code in self._running]
        for namespace in own_modules():
            file = namespace.get("__file__")  # the script loses this at its end
            if file:
                files.append(file)
        return tuple(dict.fromkeys(files))


@functools.lru_cache(maxsize=64)  # the trials of a sweep ask the same of the same files
def _search(files: tuple[str, ...], patterns: tuple[str, ...], rather_not: str) -> Frame | None:
    for pattern in patterns:
        lines: list[Frame] = []
        for file in files:
            lines += _matching(file, pattern)
        if lines:
            preferred = (line for line in lines if not re.search(rather_not, line.source))
            return next(preferred, lines[0])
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
