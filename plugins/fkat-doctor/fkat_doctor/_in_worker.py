"""The thread that samples a DataLoader worker. It sleeps in the kernel until the training process opens the gate."""

import _thread
import contextlib
import json
import os
import resource
import select
import socket
import time
from collections import defaultdict

from fkat_core import Frame
from fkat_doctor._contention import QueueClock
from fkat_doctor._spots import SpotReader, current_frames
from fkat_doctor._switching import switch_interval

TIME, MEMORY = b"t", b"m"
_INTERVALS = {TIME: 0.005, MEMORY: 0.0002}
_REPORT_EVERY = 0.05
_MAX_LINES = 12


def start(channel: socket.socket) -> None:
    """On the worker's main thread. `threading` never hears of the new one, so nothing waits for it."""
    with contextlib.suppress(RuntimeError):
        _thread.start_new_thread(_serve, (channel, _thread.get_ident(), _thread.get_native_id()))


def _serve(channel: socket.socket, main: int, native_id: int) -> None:
    try:
        _send(channel, {})
        gate, reader, queue = select.poll(), SpotReader(top="_worker_loop"), QueueClock(native_id)
        gate.register(channel, select.POLLIN)
        while True:
            try:
                mode = channel.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
            except BlockingIOError:
                switch_interval.shorten(False)
                if gate.poll()[0][1] != select.POLLIN:
                    return
                continue
            switch_interval.shorten(True)
            _send(channel, _sample(reader, main, queue, mode))
    except Exception:  # whatever has gone wrong here, the worker must not hear of it
        switch_interval.shorten(False)


def _sample(reader: SpotReader, main: int, queue: QueueClock, mode: bytes) -> dict[str, object]:
    """Seconds and page faults by line, and the seconds in which the worker made batches."""
    lines: dict[Frame, list[float]] = defaultdict(lambda: [0.0, 0])
    began = before = time.time()
    queued, faults, busy = queue.read(), _page_faults(), 0.0
    while before - began < _REPORT_EVERY:
        time.sleep(_INTERVALS[mode])
        frame = innermost = current_frames().get(main)
        line = reader.read(innermost).frame
        now, faults_now = time.time(), _page_faults()
        while frame and not (frame.f_code.co_name == "fetch" and frame.f_code.co_filename.endswith("fetch.py")):
            frame = frame.f_back
        if frame:
            busy += now - before
            if line:
                lines[line][0] += now - before
                lines[line][1] += (faults_now - faults) * (mode == MEMORY)
        frame = innermost = None  # or the batch would live as long as we sleep
        before, faults = now, faults_now
    top = sorted(lines.items(), key=lambda item: -item[1][mode == MEMORY])[:_MAX_LINES]
    return {
        "time": before,
        "seconds": before - began,
        "busy": busy,
        "queued": queue.read() - queued,
        "lines": [[*line, *costs] for line, costs in top],
    }


def _page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def _send(channel: socket.socket, message: dict[str, object]) -> None:
    with contextlib.suppress(BlockingIOError):
        channel.send(json.dumps({"pid": os.getpid(), **message}).encode(), socket.MSG_DONTWAIT)
