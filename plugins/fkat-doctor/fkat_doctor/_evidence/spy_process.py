"""The process that runs py-spy on the job, and turns its bulky traces into short messages.

It runs as a script on the standard library alone, and talks in lines of JSON on its standard input, which is a socket.
An order names the processes to record, each with its rate. It ends the recordings of the order before, as py-spy
writes only at its end, and those are then sent as one message.
"""

import contextlib
import json
import os
import re
import select
import signal
import socket
import subprocess
import sys
import time
from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import datetime
from typing import Any

_LONGEST_RECORDING = 120  # seconds, so that py-spy ends even if this process is killed
_MOST_RECORDINGS = 64
_LOOK_FOR_JOB = 5.0


class Recording:
    """One py-spy, which reads one process's memory without stopping it."""

    def __init__(self, py_spy: str, pid: int, rate: int) -> None:
        self._pid = pid
        self._rate = rate
        self._launched = time.monotonic()
        self._wall_clock_lead = time.time() - self._launched
        self._scheduled_at_first = _scheduled_seconds(pid)
        command = [py_spy, "record", "--nonblocking", "--idle", "--type-check", "--full-filenames"]
        command += ["--format=chrometrace", "--output=/dev/stdout"]
        command += [f"--pid={pid}", f"--rate={rate}", f"--duration={_LONGEST_RECORDING}"]
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={"RUST_LOG": "py_spy::config=info"},
        )
        self._scheduled_at_last: list[float] = []

    def stop(self) -> None:
        self._scheduled_at_last = _scheduled_seconds(self._pid)
        self._process.send_signal(signal.SIGINT)

    def result(self, ignored_threads: list[int]) -> dict[str, Any]:
        """Waits for py-spy's end."""
        lines = self._process.communicate()[0].decode(errors="replace").splitlines()
        trace = next((line for line in lines if line.startswith("[{")), None)
        if trace is None:
            has_failed = self._process.returncode > 0
            return {"pid": self._pid, "error": _reason(lines) if has_failed else None}
        events = [event for event in json.loads(trace) if event["tid"] not in ignored_threads]
        spent = [last - first for first, last in zip(self._scheduled_at_first, self._scheduled_at_last, strict=False)]
        return {"pid": self._pid, "rate": self._rate, "scheduled": spent, **timelines(events, self._origin(lines))}

    def _origin(self, lines: list[str]) -> float:
        """The trace counts from the moment at which py-spy logs its settings, which a busy machine may delay."""
        try:
            logged = datetime.fromisoformat(lines[0].split()[0].lstrip("["))
        except (IndexError, ValueError):
            return self._launched
        return logged.timestamp() - self._wall_clock_lead


def timelines(events: list[dict[str, Any]], origin: float) -> dict[str, Any]:
    """From the beginnings and ends of frames to each thread's `[time, stack]`, for every sample that saw a change.

    A stack is an index into `stacks`, whose entries are indices into `frames`. A thread's last stack is empty.
    """
    frames: dict[tuple[str, int, str], int] = {}
    current: dict[int, list[int]] = defaultdict(list)
    changes: dict[int, dict[int, tuple[int, ...]]] = defaultdict(dict)
    for event, following in zip(events, [*events[1:], None], strict=False):
        stack = current[event["tid"]]
        if event["ph"] == "B":
            frame = event["args"]["filename"], event["args"]["line"], event["name"].rpartition(".")[2]
            stack.append(frames.setdefault(frame, len(frames)))
        else:
            stack.pop()
        if following is None or (following["tid"], following["ts"]) != (event["tid"], event["ts"]):
            changes[event["tid"]][event["ts"]] = tuple(stack)
    stacks: dict[tuple[int, ...], int] = {}
    threads = {
        thread: [[origin + micros / 1e6, stacks.setdefault(stack, len(stacks))] for micros, stack in seen.items()]
        for thread, seen in changes.items()
    }
    return {"frames": list(frames), "stacks": list(stacks), "threads": threads}


def _reason(lines: list[str]) -> str:
    """In a few words, from what py-spy has said as it failed."""
    if re.search("permission denied|not permitted", " ".join(lines), re.IGNORECASE):
        return "permission denied"
    errors = (line.removeprefix("Error: ") for line in lines if line.startswith("Error: "))
    return next(errors, "it failed")


def _scheduled_seconds(pid: int) -> list[float]:
    """How long the process's main thread has had a core, and has waited for one."""
    try:
        with open(f"/proc/{pid}/schedstat") as file:
            return [int(field) / 1e9 for field in file.read().split()[:2]]
    except OSError:
        return []


class Server:
    def __init__(self, py_spy: str, job: int) -> None:
        self._py_spy = py_spy
        self._job = job
        self._channel = socket.socket(fileno=0)
        self._readers = ThreadPoolExecutor(_MOST_RECORDINGS)
        self._sender = ThreadPoolExecutor(1)  # so that messages keep their order
        self._recordings: list[Recording] = []

    def serve(self) -> None:
        """Until the job hangs up or ends. Its forked children may keep the socket open."""
        unread = b""
        while self._job_is_alive():
            if select.select([self._channel], [], [], _LOOK_FOR_JOB)[0]:
                received = self._channel.recv(65536)
                if not received:
                    return
                *orders, unread = (unread + received).split(b"\n")
                if orders:
                    self._obey(json.loads(orders[-1]))

    def _obey(self, order: dict[str, Any]) -> None:
        for recording in self._recordings:
            recording.stop()
        self._recordings = [Recording(self._py_spy, pid, rate) for pid, rate in order["rates"]]
        results = [self._readers.submit(recording.result, order["ignored_threads"]) for recording in self._recordings]
        self._sender.submit(self._send, order["number"], results)

    def _send(self, number: int, results: list[Future[dict[str, Any]]]) -> None:
        recordings = [result.result() for result in results]
        message = {"number": number, "recordings": recordings, "cpu": sum(os.times()[:4])}
        with contextlib.suppress(OSError):
            if self._job_is_alive():
                self._channel.sendall(json.dumps(message).encode() + b"\n")
        if not self._job_is_alive():  # py-spy ends with its process, so it is the first to know
            _end_all()

    def _job_is_alive(self) -> bool:
        try:
            with open(f"/proc/{self._job}/stat") as file:
                return file.read().rpartition(")")[2].split()[0] not in "ZX"
        except OSError:
            return False


def _end_all() -> None:
    """This process leads a group, in which each py-spy is."""
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    for warning in (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(warning, signal.SIG_IGN)  # schedulers send these to every process, and the job may go on
    try:
        Server(sys.argv[1], int(sys.argv[2])).serve()
    finally:
        _end_all()
