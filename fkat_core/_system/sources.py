"""The job's source files without secrets, for reports that quote them in another process and maybe days later.

That process can tell a secret by its look. Only the job knows the values in its own arguments and environment, so it
looks for them in its own code, and hands over a clean copy of each file that has one.
"""

import contextlib
import functools
import importlib.util
import os
import sys
from types import ModuleType

from fkat_core._system.signals import reraise_if_from_handler
from fkat_core._system.stacks import frames_of, installed_package, whose
from fkat_core._text.secrets import held_secrets, redact

_LARGEST_SCRIPT = 500_000


def redacted_sources() -> dict[str, str]:
    """By path, the text without secrets of the main script, and of the job's other files that hold one of its secrets.

    A report shows these in place of the files, and calls `redact` on any other file of the user's.
    """
    secrets = held_secrets()
    script = _file_of(sys.modules.get("__main__"))
    paths = {script}
    if secrets:
        paths |= _users_files()
    copies = {path: _clean_copy(path, secrets, is_script=path == script) for path in paths if path}
    return {path: text for path, text in copies.items() if text is not None}


def own_modules() -> dict[str, str]:
    """By name, the files of the loaded modules that are the user's own, and no installed package's."""
    ids_of_all = tuple(map(id, sys.modules.copy().values()))
    return dict(_find_own_modules(ids_of_all))


@functools.lru_cache(maxsize=1)
def _find_own_modules(_ids_of_all: tuple[int, ...]) -> dict[str, str]:
    """The work of `own_modules`. A job has thousands of modules, so the result is cached until they change."""
    modules = sys.modules.copy()
    installed = {name for name, module in modules.items() if "." not in name and "-packages" in _file_of(module)}
    files = {name: _file_of(module) for name, module in modules.items() if name.partition(".")[0] not in installed}
    return {name: file for name, file in files.items() if _is_own(file)}


def _is_own(file: str) -> bool:
    return file.endswith(".py") and "-packages" not in file and whose(file) == "own"


def _users_files() -> set[str]:
    """The loaded source files that are the user's own, or belong to an installed package that runs the training."""
    running = {frame.file for frame in frames_of(sys._getframe())}
    packages = tuple(installed_package(file) for file in running if whose(file) == "installed")
    loaded = running.union(map(_file_of, list(sys.modules.values())))
    sources = {file for file in loaded if file.endswith(".py")}
    return {file for file in sources if _is_own(file) or file.startswith(packages)}


def _file_of(module: object) -> str:
    """A module's `__file__`, or "". It is read in a way that does not make a lazy module load."""
    if not issubclass(type(module), ModuleType):
        return ""
    file = object.__getattribute__(module, "__dict__").get("__file__")
    return file if type(file) is str else ""


@functools.cache  # only the first window pays for reading
def _clean_copy(path: str, secrets: tuple[str, ...], is_script: bool) -> str | None:
    try:
        with open(path, "rb") as file:
            data = file.read()
    except OSError as error:
        reraise_if_from_handler(error)
        return None
    has_secret = any(os.fsencode(secret) in data for secret in secrets)
    if has_secret or (is_script and len(data) <= _LARGEST_SCRIPT):
        with contextlib.suppress(SyntaxError, UnicodeError):  # then no report can read it either
            return redact(importlib.util.decode_source(data))
    return None
