"""The process that opens a W&B run for the sink. It answers one line of JSON with another.

Importing wandb patches stdout, and `wandb.init` hooks `sys.exit` and becomes the run that the script's own
`wandb.init` would get. None of that may happen to the job.
"""

import contextlib
import fcntl
import json
import os
import signal
import sys
import threading
import time
from typing import Any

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
    import wandb

    settings = wandb.Settings(init_timeout=20, **_NOTHING_ABOUT_THIS_PROCESS)
    try:
        return wandb.init(**arguments, resume="allow", settings=settings)
    except Exception:
        wandb.teardown()  # or the next try would find the run's id in use
        raise


def _end_after(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    time.sleep(_LIFE_AS_AN_ORPHAN)
    os.kill(os.getpid(), signal.SIGKILL)


def main(parent: str, lock_path: str, arguments: str) -> None:
    threading.Thread(target=_end_after, args=[int(parent)], daemon=True).start()
    answers = os.dup(1)
    os.dup2(2, 1)
    with contextlib.suppress(OSError):  # not every filesystem has locks
        fcntl.lockf(os.open(lock_path, os.O_WRONLY | os.O_CREAT, 0o666), fcntl.LOCK_EX)  # a dead job's worker is first
    run = writer = None
    exit_code = 1  # unless the job lives to say otherwise
    for line in sys.stdin:
        try:
            method, values = json.loads(line)
            if method == "finish":
                exit_code = values[0]
                break
            run = run or _open(json.loads(arguments))
            writer = writer or Writer(run, own_rows=True)
            answer = {"result": getattr(writer, method)(*values)}
        except Exception as error:
            answer = {"error": str(error) or type(error).__name__}
        with contextlib.suppress(BrokenPipeError):
            os.write(answers, json.dumps(answer).encode() + b"\n")
    if run:
        run.finish(exit_code)


if __name__ == "__main__":
    main(*sys.argv[1:])
