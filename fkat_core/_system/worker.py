"""Calls into another process, for a sink whose client library must not be imported into the job."""

import contextlib
import json
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from fkat_core._system.helpers import Helper
from fkat_core._system.processes import exit_with_parent

_DYING = 1.0  # seconds from the closing of its pipes to its own status


class Worker:
    """Runs `python -m MODULE OUR_PID ARGUMENTS...` from the first call on, and again if it has died.

    The module calls `toolkit.serve`, which reads lines of `[method, arguments]` and answers each with
    `{"result": ...}` or `{"error": "..."}`. `environment` is laid over ours, where None removes.
    """

    def __init__(
        self,
        module: str,
        arguments: Sequence[str],
        environment: Mapping[str, str | None],
    ) -> None:
        self._module = module
        self._arguments = arguments
        self._environment = environment
        self._process: Helper | None = None

    def call(self, method: str, *arguments: object) -> Any:
        """The method's result. Raises RuntimeError if it raised, and ChildProcessError if the process died."""
        process = self._process or self._start()
        self._process = process
        try:
            process.stdin.write(_line(method, arguments))
            process.stdin.flush()
            answer = json.loads(process.stdout.readline())
        except (OSError, ValueError):
            process.wait(_DYING)
            self.kill()
            raise ChildProcessError(f"{self._module} ended with status {process.status}") from None
        if "error" in answer:
            raise RuntimeError(answer["error"])
        return answer["result"]

    def finish(self, method: str, *arguments: object) -> None:
        """If the process is running, make a last call and wait for its end. Raises ChildProcessError if it fails."""
        process = self._take_process()
        if process:
            with contextlib.suppress(BrokenPipeError), process.stdin:
                process.stdin.write(_line(method, arguments))
            process.stdout.read()
            status = process.wait()
            process.leave()
            if status:
                raise ChildProcessError(f"{self._module} ended with status {status}")

    def kill(self) -> None:
        """End the process at once. The next call starts another."""
        process = self._take_process()
        if process:
            process.end()

    def _take_process(self) -> Helper | None:
        process = self._process
        self._process = None
        return process

    def _start(self) -> Helper:
        ours = ("FKAT_", "_FKAT_")
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
        variables = {**inherited, **self._environment}
        return Helper(
            [sys.executable, "-P", "-m", self._module, str(os.getpid()), *self._arguments],
            {name: value for name, value in variables.items() if value is not None},
            has_pipes=True,
            niceness=5,  # less than a report's, as the last deliveries have a deadline
        )


def serve(service: object, linger: float = 0.0) -> None:
    """In a `Worker`'s process: call the service's methods as asked, and return when no more calls will come.

    If the job dies, the process is killed after `linger` seconds.
    """
    exit_with_parent(int(sys.argv[1]), linger)
    answers = os.dup(1)
    os.dup2(2, 1)  # client libraries print
    for line in sys.stdin:
        try:
            method, arguments = json.loads(line)
            answer = json.dumps({"result": getattr(service, method)(*arguments)})
        except Exception as error:
            answer = json.dumps({"error": str(error) or type(error).__name__})
        with contextlib.suppress(BrokenPipeError), open(answers, "w", closefd=False) as pipe:
            print(answer, file=pipe)


def _line(method: str, arguments: Sequence[object]) -> bytes:
    return json.dumps([method, arguments]).encode() + b"\n"
