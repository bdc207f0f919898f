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
        """Wait for py-spy to end, and return the stacks that it saw, or its `error` if it wrote no trace."""
        lines = self._process.communicate()[0].decode(errors="replace").splitlines()
        trace = next((line for line in lines if line.startswith("[{")), None)
        if trace is None:
            has_failed = self._process.returncode > 0
            return {"pid": self._pid, "error": _reason(lines) if has_failed else None}
        events = [event for event in json.loads(trace) if event["tid"] not in ignored_threads]
        clocks = zip(self._scheduled_at_first, self._scheduled_at_last, strict=False)
        spent = [last - first for first, last in clocks]
        seen = timelines(events, self._origin(lines))
        return {"pid": self._pid, "rate": self._rate, "scheduled": spent, **seen}

    def _origin(self, lines: list[str]) -> float:
        """Return the monotonic time from which the trace counts.

        That is when py-spy logs its settings, which a busy machine may delay. The fallback is the time of its launch.
        """
        try:
            timestamp = lines[0].split()[0].lstrip("[")
            logged = datetime.fromisoformat(timestamp)
        except (IndexError, ValueError):
            return self._launched
        return logged.timestamp() - self._wall_clock_lead


def timelines(events: list[dict[str, Any]], origin: float) -> dict[str, Any]:
    """Turn py-spy's events, which begin and end frames, into each thread's `[time, stack]` at every change.

    A stack is an index into `stacks`, whose entries are indices into `frames`. A thread's last stack is empty.
    """
    frames: dict[tuple[str, int, str], int] = {}
    current: dict[int, list[int]] = defaultdict(list)
    changes: dict[int, dict[int, tuple[int, ...]]] = defaultdict(dict)
    for event, following in zip(events, [*events[1:], None], strict=False):
        thread = event["tid"]
        micros = event["ts"]
        open_frames = current[thread]
        if event["ph"] == "B":
            function = event["name"].rpartition(".")[2]
            frame = (event["args"]["filename"], event["args"]["line"], function)
            open_frames.append(frames.setdefault(frame, len(frames)))
        else:
            open_frames.pop()
        ends_sample = following is None or following["tid"] != thread or following["ts"] != micros
        if ends_sample:
            changes[thread][micros] = tuple(open_frames)

    stacks: dict[tuple[int, ...], int] = {}
    threads: dict[int, list[list[float]]] = {}
    for thread, seen in changes.items():
        threads[thread] = []
        for micros, stack in seen.items():
            index = stacks.setdefault(stack, len(stacks))
            threads[thread].append([origin + micros / 1e6, index])
    return {"frames": list(frames), "stacks": list(stacks), "threads": threads}


def _reason(lines: list[str]) -> str:
    """Why py-spy has failed, in a few words, from its output."""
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
    """Takes the job's orders, starts and stops py-spy, and sends back the results."""

    def __init__(self, py_spy: str, job: int) -> None:
        self._py_spy = py_spy
        self._job = job
        self._channel = socket.socket(fileno=0)
        self._readers = ThreadPoolExecutor(_MOST_RECORDINGS)
        self._sender = ThreadPoolExecutor(1)  # so that messages keep their order
        self._recordings: list[Recording] = []

    def serve(self) -> None:
        """Obey orders until the job hangs up or ends. Its forked children may keep the socket open."""
        unread = b""
        while self._job_is_alive():
            readable, _, _ = select.select([self._channel], [], [], _LOOK_FOR_JOB)
            if not readable:
                continue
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
        results = []
        for recording in self._recordings:
            results.append(self._readers.submit(recording.result, order["ignored_threads"]))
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
                state = file.read().rpartition(")")[2].split()[0]
                return state not in "ZX"  # a zombie, or dead
        except OSError:
            return False


def _end_all() -> None:
    """Kill this process and every py-spy, all of which are in the process group that it leads."""
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    # Schedulers send these to every process, and the job may go on.
    for warning in (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(warning, signal.SIG_IGN)
    try:
        Server(sys.argv[1], int(sys.argv[2])).serve()
    finally:
        _end_all()
