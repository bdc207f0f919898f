"""Has torch sort a window's memory by kind of tensor, in a forked child.

That needs the live profiler and takes ten times as long as the export, so it cannot wait for the report process
and must not hold up training.
"""

import contextlib
import fcntl
import gc
import os
import signal
import warnings
from pathlib import Path
from typing import Any, NoReturn

import torch

from fkat_core.toolkit import exit_with_parent, start_thread
from fkat_torchprof import _files

_TIME_LIMIT = 600


def export_in_background(profiler: Any, folder: Path) -> None:
    """Fork a child that exports the memory timeline. Its log is locked while it lives, and gets its error, if any."""
    device = "cpu"
    device_type = profiler.use_device
    if device_type:
        device = f"{device_type}:{getattr(torch, device_type).current_device()}"
    parent = os.getpid()
    log_path = folder / _files.CATEGORIES_LOG
    with log_path.open("wb", buffering=0) as log, warnings.catch_warnings(action="ignore"):
        fcntl.flock(log, fcntl.LOCK_EX)
        try:
            child = os.fork()
        except OSError as error:
            log.write(f"cannot fork: {error.strerror}".encode())
            return
        if not child:
            _export(profiler, folder / _files.CATEGORIES, device, parent, log.fileno())
    start_thread("torchprof", _reap, child)


def _export(profiler: Any, path: Path, device: str, parent: int, log: int) -> NoReturn:
    try:
        gc.disable()  # the job's finalizers are not ours to run
        signal.set_wakeup_fd(-1)
        for number in signal.valid_signals():
            if callable(signal.getsignal(number)):
                signal.signal(number, signal.SIG_DFL)
        signal.alarm(_TIME_LIMIT)
        os.nice(10)
        exit_with_parent(parent)
        scratch = path.with_suffix(".part")
        profiler.export_memory_timeline(str(scratch), device)
        scratch.replace(path)
    except BaseException as error:
        os.write(log, f"{type(error).__name__}: {error}".encode(errors="replace"))
    finally:
        os._exit(0)


def _reap(child: int) -> None:
    with contextlib.suppress(ChildProcessError):  # the job may reap its children itself
        os.waitpid(child, 0)
