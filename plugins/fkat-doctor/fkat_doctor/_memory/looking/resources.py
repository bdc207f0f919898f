"""What a job can run out of, other than memory: open files, shared memory and the room on local disks."""

import contextlib
import os
import re
import resource
from pathlib import Path

import psutil

from fkat_doctor._memory.facts import A_CHANGE, FILES, SHARED_MEMORY, Room

# Only these kinds of filesystem are asked, as one on the network may block for ever.
_LOCAL = re.compile(r"ext\d|xfs|btrfs|zfs|f2fs|overlay|tmpfs")
_MOST_MOUNTS = 32


class Resources:
    """Reads the gauges of open files, shared memory and disks."""

    def __init__(self) -> None:
        self.written = 0
        """The bytes that this process had written at the last reading."""
        self._written_before = _bytes_written()
        self._mounts: list[str] | None = None
        self._first_used: dict[str, int | None] = {}  # None once it has changed

    def read(self, has_workers: bool) -> dict[str, tuple[int, Room]]:
        """What is used and what is left, by gauge. Disks on which nothing has ever changed are left out."""
        self.written = max(self.written, _bytes_written() - self._written_before)
        gauges = {}
        # There may be no /proc, or no descriptor left to ask with.
        with contextlib.suppress(OSError):
            gauges[FILES] = _open_files()
            if self._mounts is None and self.written > A_CHANGE:
                self._mounts = _local_mounts()
        mounts = set(self._mounts or ())
        if has_workers:
            mounts.add(SHARED_MEMORY)
        for mount in mounts:
            with contextlib.suppress(OSError):
                disk = psutil.disk_usage(mount)
                if self._first_used.setdefault(mount, disk.used) != disk.used:
                    self._first_used[mount] = None
                    gauges[mount] = disk.used, Room(disk.free, "its size")
        return gauges


def _open_files() -> tuple[int, Room]:
    # Older kernels give the folder no size.
    count = os.stat("/proc/self/fd").st_size or len(os.listdir("/proc/self/fd"))
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return count, Room(max(limit - count, 0), f"the limit of {limit:,}")


def _bytes_written() -> int:
    """The bytes that this process has written, to files, pipes and terminals alike. Zero if the kernel won't say."""
    with contextlib.suppress(OSError, IndexError):
        return int(Path("/proc/self/io").read_bytes().split()[3])
    return 0


def _local_mounts() -> list[str]:
    """One mount point for each writable local device: the one with the shortest path."""
    disks = psutil.disk_partitions(all=True)
    by_device = {}
    for disk in sorted(disks, key=lambda disk: -len(disk.mountpoint)):
        # A container has single files mounted, such as /etc/hosts, often from the disk that it runs on.
        if _LOCAL.fullmatch(disk.fstype) and "rw" in disk.opts and os.path.isdir(disk.mountpoint):
            device = disk.mountpoint if disk.fstype == "tmpfs" else disk.device
            by_device[device] = disk.mountpoint
    mounts = [mount for mount in by_device.values() if not mount.startswith(("/sys", "/proc"))]
    return mounts[-_MOST_MOUNTS:]
