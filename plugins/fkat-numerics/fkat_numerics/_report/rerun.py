"""The command that repeats this job and traces the steps of a fault."""

import contextlib
import multiprocessing
import os
import shlex
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from fkat_core.toolkit import redact_command

_KEPT_VARIABLES = ("FKAT_PLUGINS", "FKAT_CONFIG")  # others may hold addresses and keys, or name this very run
_MAX_ANCESTORS = 4


def rerun_command(steps: str) -> str:
    words = [f'FKAT_NUMERICS_SCHEDULE="steps {steps}"']
    for name in _KEPT_VARIABLES:
        value = os.environ.get(name)
        if value:
            words.append(f"{name}={shlex.quote(value)}")
    words.append(shlex.join(redact_command(_command())))
    return " ".join(words)


def _command() -> list[str]:
    """The job's command as it was typed. A rank's own arguments lack `fkat run` and the launcher."""
    ancestors = [_as_typed(words) for words in _ancestors()]
    for words in ancestors:
        if words[:2] == ["fkat", "run"]:
            return words
        if words[1:4] == ["-m", "fkat_core", "run"]:
            return words
    if ancestors and ("TORCHELASTIC_RUN_ID" in os.environ or multiprocessing.parent_process()):
        return ancestors[0]
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    script = ["-m", spec.name.removesuffix(".__main__")] if spec else sys.argv[:1]
    return _as_typed([sys.executable, *script, *sys.argv[1:]])


def _ancestors() -> Iterator[list[str]]:
    """The command lines of this process's parent, its parent and so on."""
    pid = os.getppid()
    with contextlib.suppress(OSError, ValueError, IndexError):
        for _ in range(_MAX_ANCESTORS):
            words = os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes()).split("\0")[:-1]
            if not words:
                return
            yield words
            stat = Path(f"/proc/{pid}/stat").read_text()
            fields_after_name = stat.rpartition(")")[2].split()
            pid = int(fields_after_name[1])


def _as_typed(words: list[str]) -> list[str]:
    """Shorten a command: drop the interpreter before `fkat` or `torchrun`, and a folder that the shell would find."""
    name = Path(words[0]).name
    if len(words) > 1 and name.startswith("python"):
        script = Path(words[1]).name
        if script in ("fkat", "torchrun"):
            return [script, *words[2:]]
    return [name, *words[1:]] if shutil.which(name) == words[0] else words
