"""Finds how long torchrun waits before it kills its workers after a signal.

That is 30 s by default, however long the scheduler would have waited.
"""

import itertools
import os
from pathlib import Path

_VARIABLE = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"
_DEFAULT = 30


def patience() -> float | None:
    """In a worker: the seconds that torchrun gives it after a signal. None under any other launcher."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    given = _given_as_argument()
    if given is None:
        given = os.environ.get(_VARIABLE, "").strip()
    return float(given) if given.isdecimal() else _DEFAULT


def _given_as_argument() -> str | None:
    """The value of `--shutdown-timeout` on the command line of torchrun, which is our parent, or None."""
    try:
        command = Path(f"/proc/{os.getppid()}/cmdline").read_text(errors="replace")
    except OSError:
        return None
    words = command.replace("=", "\0").split("\0")
    for flag, value in itertools.pairwise(words):
        if flag.replace("_", "-") == "--shutdown-timeout":
            return value
    return None
