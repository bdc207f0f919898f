"""The command that started the job. A rank's own arguments do not show a launcher such as torchrun."""

import contextlib
import json
import os
import re
import time
from pathlib import Path

from fkat_core._system.processes import started_at
from fkat_core._text.secrets import redact_command

_VARIABLE = "_FKAT_LAUNCH_COMMAND"
_SECONDS = "_FKAT_LAUNCH_SECONDS"
_LONGEST = 8000  # the job's arguments and variables share a limit
# An argument that holds several commands, as for `bash -c`, is hidden: one may be a login with a bare key.
_SEVERAL_COMMANDS = re.compile(r"[;&|\n]")


def as_variables(command: list[str]) -> dict[str, str]:
    """What `fkat run` adds to the job's environment."""
    text = json.dumps(_shown(command))
    return {
        _VARIABLE: text if len(text) <= _LONGEST else "",
        _SECONDS: f"{time.time() - started_at():.2f}",
    }


def delay() -> float:
    """The seconds that `fkat run` took before it started the job."""
    return float(os.environ.get(_SECONDS) or 0)


def recorded() -> list[str] | None:
    """Return the command that launched the job, with its secrets removed, or None if it is not known."""
    with contextlib.suppress(OSError, ValueError, TypeError, IndexError):
        told = os.environ.get(_VARIABLE)
        if told:
            return _shown(json.loads(told))
        if "TORCHELASTIC_RUN_ID" in os.environ:
            parent = Path(f"/proc/{os.getppid()}/cmdline").read_bytes()
            return _shown(os.fsdecode(parent).removesuffix("\0").split("\0"))
    return None


def _shown(command: list[str]) -> list[str]:
    """Return the command as it is recorded: without secrets, and without the path of a program in a `bin` folder."""
    if _is_python_and_its_script(command):
        command = command[1:]
    program = Path(command[0])
    arguments = ["..." if _SEVERAL_COMMANDS.search(word) else word for word in command[1:]]
    name = program.name if program.parent.name == "bin" else command[0]
    return redact_command([name, *arguments])


def _is_python_and_its_script(command: list[str]) -> bool:
    """Whether this is an installed command as the kernel shows it: `/env/bin/python /env/bin/torchrun`."""
    folder, program = os.path.split(command[0])
    if len(command) < 2 or not folder:
        return False
    return program.startswith("python") and os.path.dirname(command[1]) == folder
