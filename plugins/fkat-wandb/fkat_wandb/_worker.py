"""The process that opens a W&B run for the sink.

Importing wandb patches stdout, and `wandb.init` hooks `sys.exit` and becomes the run that the script's own
`wandb.init` would get. None of that may happen to the job.
"""

import contextlib
import fcntl
import functools
import json
import os
import sys
from typing import Any
from urllib.parse import urlsplit

from fkat_core.toolkit import serve
from fkat_wandb._writer import Writer

_LIFE_AS_AN_ORPHAN = 20.0
_NOTHING_ABOUT_THIS_PROCESS = {
    "console": "off",
    "disable_git": True,
    "save_code": False,
    "silent": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}


def _open(arguments: dict[str, Any]) -> Any:
    """Open a W&B run. `arguments` are those of `wandb.init`, and perhaps the `host` that the run belongs on."""
    import wandb

    host = arguments.pop("host", None)
    # The script may have named its server in code. A run folder is not trusted with where our key is sent.
    if host and arguments["mode"] == "online":
        our_host = urlsplit(wandb.setup().settings.base_url).hostname
        if host != our_host:
            raise ValueError(f"the job's W&B server is {host}. Name it in WANDB_BASE_URL")
    settings = wandb.Settings(init_timeout=20, **_NOTHING_ABOUT_THIS_PROCESS)
    try:
        return wandb.init(**arguments, resume="allow", settings=settings)
    except Exception:
        wandb.teardown()  # or the next try would find the run's id in use
        raise


class Service:
    """A `Writer` whose run is opened by the first call."""

    def __init__(self, lock_path: str, arguments: str) -> None:
        self._lock_path = lock_path
        self._arguments = arguments
        self._run: Any = None
        self._exit_code = 1  # unless the job lives to say otherwise

    def write(self, entry: dict[str, Any]) -> str | None:
        return self._writer.write(entry)

    def read_tags(self) -> dict[str, str]:
        return self._writer.read_tags()

    def finish(self, exit_code: int) -> None:
        self._exit_code = exit_code

    def close(self) -> None:
        if self._run:
            self._run.finish(self._exit_code)

    @functools.cached_property
    def _writer(self) -> Writer:
        with contextlib.suppress(OSError):  # not every filesystem has locks
            fcntl.lockf(self._lock, fcntl.LOCK_EX)  # waits for a dead job's worker to finish
        self._run = _open(json.loads(self._arguments))
        return Writer(self._run, own_rows=True)

    @functools.cached_property
    def _lock(self) -> int:
        return os.open(self._lock_path, os.O_WRONLY | os.O_CREAT, 0o666)


if __name__ == "__main__":
    with contextlib.closing(Service(*sys.argv[2:])) as service:
        serve(service, linger=_LIFE_AS_AN_ORPHAN)
