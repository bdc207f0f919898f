"""torchrun kills its workers 30 s after passing a signal on, however long the scheduler would have waited."""

import os
from pathlib import Path

_VARIABLE = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"
_DEFAULT = 30


def patience() -> float | None:
    """In a worker: the seconds that torchrun gives it after a signal. None under any other launcher."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    try:
        words = Path(f"/proc/{os.getppid()}/cmdline").read_text(errors="replace").replace("=", "\0").split("\0")
    except OSError:
        words = []
    flags = [at + 1 for at, word in enumerate(words[:-1]) if word.replace("_", "-") == "--shutdown-timeout"]
    given = words[flags[0]] if flags else os.environ.get(_VARIABLE, "").strip()
    return float(given) if given.isdecimal() else _DEFAULT
