"""A writer for a run that the job does not have open: one of our own, or one that has ended."""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

# These would tie the worker to the job's own W&B service, run or sweep.
_NOT_INHERITED = ("FKAT_", "_FKAT_", "WANDB_SERVICE", "WANDB_RUN_ID", "WANDB_RESUME", "WANDB_SWEEP", "WANDB_LAUNCH")


class DetachedWriter:
    """Has a `Writer` in a `_worker` process. `arguments` are those of `wandb.init`."""

    def __init__(self, arguments: Mapping[str, Any], lock: Path) -> None:
        self._command = [sys.executable, "-P", "-m", "fkat_wandb._worker", str(os.getpid()), str(lock)]
        self._command.append(json.dumps(arguments))
        self._worker: subprocess.Popen[bytes] | None = None

    def write(self, entry: dict[str, Any]) -> None:
        self._call("write", entry)

    def read_tags(self) -> dict[str, str]:
        return dict(self._call("read_tags"))

    def finish(self, exit_code: int) -> None:
        worker, self._worker = self._worker, None
        if worker:
            worker.communicate(json.dumps(["finish", [exit_code]]).encode() + b"\n")
            if worker.returncode:
                raise ChildProcessError(f"W&B's client ended with status {worker.returncode}")

    def _call(self, method: str, *arguments: object) -> Any:
        worker = self._worker = self._worker or subprocess.Popen(
            self._command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)},
            start_new_session=True,  # a signal to the job's group must leave it for the last deliveries
        )
        assert worker.stdin
        assert worker.stdout
        try:
            worker.stdin.write(json.dumps([method, arguments]).encode() + b"\n")
            worker.stdin.flush()
            answer = json.loads(worker.stdout.readline())
        except (OSError, ValueError):
            self._worker = None
            with contextlib.suppress(OSError), worker:
                worker.kill()
            raise ChildProcessError(f"W&B's client ended with status {worker.returncode}") from None
        if "error" in answer:
            raise RuntimeError(answer["error"])
        return answer["result"]
