"""Calls MLflow's own client, in a process where its imports, retries and random draws cannot touch the job."""

import functools
from collections.abc import Callable
from typing import Any

from fkat_core import Worker


class LibraryClient:
    """Has the methods of `_worker.Client`."""

    def __init__(self, uri: str) -> None:
        environment = {
            "MLFLOW_TRACKING_URI": uri,  # not an argument, which other users could read
            "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
            "MLFLOW_DISABLE_TELEMETRY": "true",
        }
        self._worker = Worker("fkat_mlflow._worker", [], environment)

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return functools.partial(self._worker.call, method)

    def close(self) -> None:
        self._worker.kill()
