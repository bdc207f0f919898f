"""Calls MLflow's own client, in a process where its imports, retries and random draws cannot touch the job."""

import contextlib
import functools
import json
import os
import subprocess
import sys
from collections.abc import Callable
from typing import Any


class LibraryClient:
    """Has the methods of `_worker.Client`. The process starts at the first call."""

    def __init__(self, uri: str) -> None:
        self._uri = uri
        self._worker: subprocess.Popen[bytes] | None = None

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return functools.partial(self._call, method)

    def close(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            with contextlib.suppress(OSError), worker:
                worker.kill()

    def _call(self, method: str, *arguments: object) -> Any:
        worker = self._worker = self._worker or self._start()
        assert worker.stdin
        assert worker.stdout
        try:
            worker.stdin.write(json.dumps([method, arguments]).encode() + b"\n")
            worker.stdin.flush()
            answer = json.loads(worker.stdout.readline())
        except (OSError, ValueError):
            self.close()
            raise ChildProcessError(f"MLflow's client ended with status {worker.returncode}") from None
        if "error" in answer:
            raise RuntimeError(answer["error"])
        return answer["result"]

    def _start(self) -> subprocess.Popen[bytes]:
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("FKAT_", "_FKAT_"))}
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "fkat_mlflow._worker", str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={
                **inherited,
                "MLFLOW_TRACKING_URI": self._uri,  # not an argument, which other users could read
                "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
                "MLFLOW_DISABLE_TELEMETRY": "true",
            },
            start_new_session=True,  # a signal to the job's group must leave it for the last deliveries
        )
