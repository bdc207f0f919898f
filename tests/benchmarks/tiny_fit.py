"""The job of the cost benchmarks: under FRAMEWORK and OBSERVER, it takes steps when REFEREE says so."""

import json
import os
import socket
import time

import torch

from harness import tiny_jobs

COLD_STEPS = 8  # after a wait, for the caches


def observers(name):
    if name == "fkat 0.1.2":
        from fkat.pytorch.callbacks.monitoring import DpSyncMonitor, HardwareStats
        from fkat.pytorch.callbacks.monitoring.dp import EnvDpGroup
        from fkat.pytorch.schedule import Every

        return [HardwareStats(schedule=Every(n_batches=1)), DpSyncMonitor(EnvDpGroup(1), Every(n_batches=1))]
    if name in ("empty callback", "DeviceStatsMonitor"):
        from lightning.pytorch import callbacks

        return [callbacks.Callback() if name == "empty callback" else callbacks.DeviceStatsMonitor()]
    return []


def orders(referee):
    """Yields after each step. An order is a word and numbers, and its answer a line of JSON."""
    print(os.getpid(), file=referee, flush=True)
    for word, *numbers, number in map(json.loads, referee):
        if word == "run":  # for some seconds
            answer, end = 0, time.monotonic() + number
            while time.monotonic() < end:
                answer += 1
                yield True
        elif word == "time":
            yield from [True] * COLD_STEPS
            began = time.thread_time()
            yield from [True] * number
            answer = (time.thread_time() - began) / number
        elif word == "count":
            (counter := tiny_jobs.CallCounter()).start()
            yield from [True] * number
            answer = counter.stop().total() / number
        elif word == "threads":  # the seconds of CPU that each of ours has had
            from fkat_core.toolkit import own_threads

            answer = {one.name: time.clock_gettime(time.pthread_getcpuclockid(one.ident)) for one in own_threads()}
        else:  # steps that also "sleep" so many seconds, or "multiply" so often
            answer, square = None, torch.ones(300, 300)
            for _ in range(number):
                time.sleep(numbers[0]) if word == "sleep" else [
                    (square @ square)[0, 0].item() for _ in range(numbers[0])
                ]
                yield True
        print(json.dumps(answer), file=referee, flush=True)
    while True:
        yield False


with socket.create_connection(("127.0.0.1", int(os.environ["REFEREE"]))) as connection:
    train = getattr(tiny_jobs, os.environ["FRAMEWORK"])
    train(orders(connection.makefile("rw")).__next__, observers(os.environ["OBSERVER"]))
