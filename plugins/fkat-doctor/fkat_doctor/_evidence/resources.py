"""What a job can run out of, other than memory: file descriptors, shared memory and room on a local disk."""

import contextlib
import os
import re
import resource
import time
from collections import defaultdict
from pathlib import Path

from fkat_doctor._evidence.growth import MB, Reading, Series

SHARED_MEMORY = "/dev/shm"

_LOCAL = re.compile(r"ext\d|xfs|btrfs|zfs|f2fs|overlay|tmpfs")  # asking a network's filesystem may block for ever
_WORTH_A_LOOK = 2 * MB  # written by this process
_MOST_MOUNTS = 32


class Resources:
    def __init__(self) -> None:
        self.descriptors = Series()
        self.written = Series()
        """The bytes that this process has written."""
        self.used: dict[str, Series] = defaultdict(Series)
        """By mount point."""
        self.free: dict[str, float] = {}
        self._written_before = _bytes_written()
        self._mounts: list[str] | None = None
        self._due = 0.0

    @property
    def descriptor_limit(self) -> int:
        return resource.getrlimit(resource.RLIMIT_NOFILE)[0]

    def read(self, step: int, has_workers: bool) -> None:
        """`step` counts those of all stages."""
        if (now := time.monotonic()) < self._due or (self.written.readings and step == self.written.readings[-1].step):
            return
        written = _bytes_written() - self._written_before
        self.written.add(Reading(step, now, written))
        if self._mounts is None and written > _WORTH_A_LOOK:
            with contextlib.suppress(OSError):  # there may be no descriptor left to ask with
                self._mounts = _local_mounts()
        began = time.thread_time()
        with contextlib.suppress(OSError):
            self.descriptors.add(
                Reading(step, now, os.stat("/proc/self/fd").st_size or len(os.listdir("/proc/self/fd")))
            )
        for mount in {*(self._mounts or ()), *[SHARED_MEMORY] * has_workers}:
            with contextlib.suppress(OSError):
                found = os.statvfs(mount)
                self.free[mount] = found.f_bavail * found.f_frsize
                self.used[mount].add(Reading(step, now, (found.f_blocks - found.f_bfree) * found.f_frsize))
        self._due = now + 300 * (time.thread_time() - began)


def _bytes_written() -> int:
    with contextlib.suppress(OSError, IndexError):
        return int(Path("/proc/self/io").read_bytes().split()[3])
    return 0


def _local_mounts() -> list[str]:
    import psutil

    writable = (one for one in psutil.disk_partitions(all=True) if _LOCAL.fullmatch(one.fstype) and "rw" in one.opts)
    by_device = {}
    for partition in sorted(writable, key=lambda one: -len(one.mountpoint)):  # the shortest path stands for a device
        by_device[partition.mountpoint if partition.fstype == "tmpfs" else partition.device] = partition.mountpoint
    return [mount for mount in by_device.values() if not mount.startswith(("/sys", "/proc"))][-_MOST_MOUNTS:]
