"""Keeps the user's code that ran, its configuration files and the variables that steer it, without secrets."""

import itertools
import os
import re
import sys
import threading
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import TypedDict

from fkat_core import Process, Run, StandAside, hookimpl, redact
from fkat_core.toolkit import launch_folder, own_modules, reraise_if_from_handler, start_thread

PLUGIN = "source"
FILE_PREFIX = "file "
"""Begins each file's key in the evidence. A module's name follows, or `configuration N` for the Nth such file."""
VARIABLES = "variables"

_ALL_TEXT = 1_000_000  # bytes
_LARGEST_TEXT = 200_000
_LARGEST_DIGESTED = 2_000_000
_MOST_FILES = 500
_INTERVAL = 10.0  # seconds between looks for modules that were imported late
_EXIT_PATIENCE = 2.0
_CLOCK_SLACK = 2.0

_CONFIGURATION = re.compile(r".*\.(ya?ml|gin)|.*(conf|cfg|param|setting).*\.(json|toml)", re.IGNORECASE)
_PRIVATE_NAME = re.compile(r"secret|cred|passw|account|kube|(\b|_)(key|token|auth)s?(\b|_)", re.IGNORECASE)
_LONG_WORD = re.compile(r"[A-Za-z0-9]{20,}")
_HASH = re.compile(r"\b[0-9a-f]{32,}\b")
_STEERING = re.compile(r"(OMP|MKL|OPENBLAS|CUDA|CUBLAS|CUDNN|NCCL|TORCH\w*|PYTORCH|TOKENIZERS)_|PYTHONHASHSEED")
_DIFFERS_ANYWAY = re.compile(r"TORCHELASTIC_|(^|_)(DIR|FILE|PATH|PORT|ADDR|ID|PID|JOBID)$")
_READ_BY_THE_CODE = re.compile(r"""(?:environ\[|environ\.get\(|getenv\()\s*["'](\w+)["']""")
_NUMBER_OR_SWITCH = re.compile(r"[\d.e+-]{1,7}|true|false", re.IGNORECASE)


class KeptFile(TypedDict):
    """A file of the user's, as the evidence holds it."""

    path: str
    text: str | None
    """None if the file is over the size limits. Then only the `digest` tells whether it has changed."""
    digest: str | None
    hashes: str | None
    """A digest of the hashes in the text, such as a pinned revision. The text hides them, as they look like keys."""
    is_newer: bool
    """It was written after the process began, so what ran may have been an earlier version."""


class Source:
    """Keeps your code and settings, so that fkat compare can show what has changed."""

    def __init__(self) -> None:
        self._files: dict[str, KeptFile] = {}
        self._seen: set[str] = set()
        self._room = _ALL_TEXT
        self._module_count = 0
        self._variables = set[str]()
        self._lock = threading.Lock()

    @hookimpl
    def on_start(self, run: Run) -> None:
        if run.rank:
            raise StandAside
        self._run = run
        self._evidence = run.evidence()
        self._environment = dict(os.environ)
        self._began = Process(run.process_folder).started
        run.every(_INTERVAL, self._look_for_new_modules, own_thread=False).trigger()

    @hookimpl
    def on_finish(self) -> None:
        """Save the files a last time. A thread does it, as the code may lie on a disk that does not answer."""
        try:
            thread = start_thread(PLUGIN, self._keep)
        except RuntimeError as error:  # no more threads are to be had
            reraise_if_from_handler(error)
            self._keep()
        else:
            thread.join(_EXIT_PATIENCE)

    def _look_for_new_modules(self) -> None:
        if len(sys.modules) != self._module_count:
            self._module_count = len(sys.modules)
            self._keep()

    def _keep(self) -> None:
        with self._lock:
            for name, path in itertools.islice(_wanted_files(), _MOST_FILES):
                if path not in self._seen and len(self._seen) < _MOST_FILES:
                    self._seen.add(path)
                    self._read(name, Path(path))
            # All of them again, as the job may have come by a secret since the last time.
            for name, file in self._files.items():
                self._evidence.put(FILE_PREFIX + name, file, erase=True)
            self._evidence.put(VARIABLES, self._steering_variables(), erase=True)

    def _read(self, name: str, path: Path) -> None:
        try:
            if not path.is_file():
                return
            with path.open("rb") as opened:
                data = opened.read(_LARGEST_DIGESTED)
                is_newer = os.fstat(opened.fileno()).st_mtime > self._began + _CLOCK_SLACK
        except OSError:
            return
        file = KeptFile(path=_shown(path), text=None, digest=None, hashes=None, is_newer=is_newer)
        if len(data) <= min(_LARGEST_TEXT, self._room):
            self._room -= len(data)
            text = data.decode("utf-8-sig", errors="replace")
            file["text"] = _LONG_WORD.sub(_hidden_if_random, redact(text))
            file["hashes"] = _digest(" ".join(_HASH.findall(text)).encode())
            self._variables.update(_READ_BY_THE_CODE.findall(text))
        else:
            file["digest"] = _digest(data)
            self._run.budget.leave_out("the text of some files, as it keeps 1 MB in all and 200 kB of one.", PLUGIN)
        self._files[name] = file

    def _steering_variables(self) -> dict[str, str]:
        variables = sorted(self._environment.items())
        return {name: value for name, value in variables if self._is_steering(name, value)}

    def _is_steering(self, name: str, value: str) -> bool:
        """Whether to keep this variable: a setting of torch, CUDA and the like, or one that the job's code reads.

        The latter may hold anything, so it is kept only if it is a number or a switch.
        """
        if _DIFFERS_ANYWAY.search(name):
            return False
        if _STEERING.match(name):
            return True
        return name in self._variables and bool(_NUMBER_OR_SWITCH.fullmatch(value))


def _wanted_files() -> Iterator[tuple[str, str]]:
    """Names and paths: the configuration, the script, the modules beside it, and then any others."""
    for number, path in enumerate(_configuration_files(), 1):
        yield f"configuration {number}", path
    modules = own_modules()
    script = modules.get("__main__")
    home = os.path.join(os.path.dirname(script) if script else launch_folder(), "")

    def priority(name: str) -> tuple[bool, bool, str]:
        return name != "__main__", not modules[name].startswith(home), name

    for name in sorted(modules, key=priority):
        if not _PRIVATE_NAME.search(os.path.basename(modules[name])):
            yield name, modules[name]


def _configuration_files() -> Iterator[str]:
    for before, word in itertools.pairwise(map(str, sys.argv)):
        flag, _, path = word.rpartition("=")
        if not flag and before.startswith("-"):
            flag = before
        label = f"{flag} {os.path.basename(path)}"
        if _CONFIGURATION.fullmatch(label) and not _PRIVATE_NAME.search(label):
            yield os.path.join(launch_folder(), path)


def _digest(data: bytes) -> str:
    """Four hexadecimal digits, which are too few to test guesses of a secret against."""
    return f"{zlib.crc32(data) & 0xFFFF:04x}"


def _shown(path: Path) -> str:
    if path.is_relative_to(launch_folder()):
        return str(path.relative_to(launch_folder()))
    return str(path)


def _hidden_if_random(word: re.Match[str]) -> str:
    """`***` for a long word that looks like a key, with three or more digits among letters, and otherwise the word.

    Whole files are kept, so a key must be hidden even if it has no telling name beside it.
    """
    digits = sum(map(str.isdigit, word[0]))
    return "***" if 3 <= digits < len(word[0]) else word[0]
