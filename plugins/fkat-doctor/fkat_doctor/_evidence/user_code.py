"""Finds lines of the user's code that no stack shows, such as where a setting is made."""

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
