"""Starts `tiny_fit.py` under an observer, gives it orders, and reads what the kernel has counted of its processes."""

import collections
import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from harness.jobs import free_port

JOB = Path(__file__).with_name("tiny_fit.py")
PEERS = Path(__file__).parents[2] / ".venv-peers/bin"


def command(observer, under):
    if observer == "TraceML":
        loopback = [f"--{flag}=127.0.0.1" for flag in ("master-addr", "aggregator-host", "aggregator-bind-host")]
        ports = [f"--master-port={free_port()}", f"--aggregator-port={free_port()}"]
        return [PEERS / "traceml", "run", *loopback, *ports, JOB]
    if observer == "fkat 0.1.2":
        return [PEERS / "python", JOB]
    name, _, python = observer.partition(" in ")
    job = [*under, python or sys.executable, JOB]
    return [python or sys.executable, "-m", "fkat_core", "run", *job] if name.startswith("fkat") else job


class Job:
    """`under` is a command in front of Python, such as valgrind.

    Our observer may be `fkat`, `fkat with PLUGINS`, or `fkat in PYTHON` for another installed version.
    """

    def __init__(self, framework, observer, under=(), **variables):
        self._server, self._log = socket.create_server(("127.0.0.1", 0)), Path(tempfile.mkstemp(".log", dir=".")[1])
        self._port = str(self._server.getsockname()[1])
        variables |= {"FRAMEWORK": framework, "OBSERVER": observer, "REFEREE": self._port}
        variables |= dict.fromkeys(["MLFLOW_DISABLE_TELEMETRY", "AWS_EC2_METADATA_DISABLED", "DO_NOT_TRACK"], "true")
        if plugins := observer.partition("fkat with ")[2]:
            variables["FKAT_PLUGINS"] = plugins
        with self._log.open("w") as log:
            self._launcher = psutil.Popen(command(observer, under), env=os.environ | variables, stdout=log, stderr=log)

    def __enter__(self):
        self._server.settimeout(900)
        with self._server, self._server.accept()[0] as connection:
            self._line = connection.makefile("rw")
        self.pid = self._answer()
        return self

    def __exit__(self, *_):
        self._line.close()
        self._launcher.wait()

    def order(self, *order):
        print(json.dumps(order), file=self._line, flush=True)
        return self._answer()

    def _processes(self):
        """Helpers need not descend from the launcher, but they have its variables."""
        found = {self._launcher, *self._launcher.children(recursive=True)}
        for process in psutil.process_iter(["environ"]):
            if (process.info["environ"] or {}).get("REFEREE") == self._port:
                found.add(process)
        return found

    def beside(self):
        """The CPU seconds and wake-ups so far of all but the training thread, launchers and helpers included."""
        totals = collections.Counter()
        for process in self._processes():
            with contextlib.suppress(OSError, psutil.Error):
                totals["seconds"] += time_of(process.pid) + sum(process.cpu_times()[2:4])
                for task in Path(f"/proc/{process.pid}/task").iterdir():
                    if int(task.name) != self.pid:
                        totals["wakeups"] += int(re.search(r"\nvoluntary.*\t(\d+)", (task / "status").read_text())[1])
        totals["seconds"] -= int(Path(f"/proc/{self.pid}/schedstat").read_text().split()[0]) / 1e9
        return totals

    def system_calls(self, steps):
        """Of the training thread, in one step."""
        with subprocess.Popen(["strace", "-c", "-p", str(self.pid)], stderr=subprocess.PIPE, text=True) as strace:
            strace.stderr.readline()  # "attached"
            self.order("time", steps)
            strace.terminate()
            return int(strace.stderr.read().splitlines()[-1].split()[3]) / steps

    def _answer(self):
        return json.loads(self._line.readline() or sys.exit(f"{self._log}:\n{self._log.read_text()[-2000:]}"))


def time_of(pid):
    """A process's CPU clock, which unlike /proc counts in nanoseconds and remembers the threads that have ended."""
    return time.clock_gettime(~pid << 3 | 2)
