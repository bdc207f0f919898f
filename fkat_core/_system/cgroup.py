"""The limits that a container or a batch scheduler puts on this process, from cgroup v1 or v2."""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

_NO_LIMIT = 2**60  # v1 writes "unlimited" as a number near 2**63
_DEFAULT_PERIOD = 100_000  # microseconds


class _MemoryFiles(NamedTuple):
    """What a version of cgroup calls its figures on memory."""

    source: str
    limit: str
    usage: str
    cache_field: str


_MEMORY_V1 = _MemoryFiles(
    "cgroup v1",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    "total_inactive_file",
)
_MEMORY_V2 = _MemoryFiles("cgroup v2", "memory.max", "memory.current", "inactive_file")


class Limit(NamedTuple):
    """A limit, how much of it is used, and which version of cgroup has set it."""

    limit: float
    used: float
    source: str


class Cgroup:
    """This process's control group. A limit may be set on any ancestor, and the tightest counts.

    `root` is where `proc` and `sys` lie.
    """

    def __init__(self, root: str | os.PathLike[str] = "/") -> None:
        self._root = Path(root)
        self._memory = self._folders("memory")
        self._cpu = self._folders("cpu")
        self._cpu_usage = self._folders("cpuacct")

    def memory(self) -> Limit | None:
        """The `limit` in bytes, the bytes `used` that cannot be reclaimed, and the `source`. None if unlimited."""
        limits = map(_memory_limit, self._memory)
        return min((limit for limit in limits if limit), default=None)

    def cpu(self) -> Limit | None:
        """The `limit` in CPUs, the CPU seconds `used` so far, and the `source`. None if unlimited."""
        limits = []
        for depth, folder in enumerate(self._cpu):
            limit = _cpu_limit_v2(folder)
            if limit is None and depth < len(self._cpu_usage):
                limit = _cpu_limit_v1(folder, self._cpu_usage[depth])
            if limit is not None:
                limits.append(limit)
        return min(limits, default=None)

    def cpu_throttled(self) -> float:
        """The seconds so far for which a quota has held the group back, added up over its CPUs."""
        stats = [folder / "cpu.stat" for folder in self._cpu]
        v1_nanoseconds = max(_field(stat, "throttled_time") or 0 for stat in stats)
        v2_microseconds = max(_field(stat, "throttled_usec") or 0 for stat in stats)
        return max(v1_nanoseconds / 1e9, v2_microseconds / 1e6)

    def oom_kill_counter(self) -> Path | None:
        """The narrowest file with a line `oom_kill N` that counts this process among others."""
        files = []
        for folder in self._memory:
            files += [folder / "memory.events", folder / "memory.oom_control"]
        files.append(self._root / "proc/vmstat")
        return next((file for file in files if _field(file, "oom_kill") is not None), None)

    def _folders(self, controller: str) -> list[Path]:
        """Our own group's folder, then its ancestors'."""
        groups = self._own_groups()
        names = next((names for names in groups if controller in names.split(",")), "")
        path = groups.get(names, "/")
        top = self._root / "sys/fs/cgroup"
        if names:  # v1, which has a mount for each set of controllers
            top /= names if (top / names).is_dir() else controller
        # Inside a container the path may be the host's, while our own group is mounted at the top.
        parts = [part for part in path.split("/") if part not in ("", "..")]
        while parts and not top.joinpath(*parts).is_dir():
            parts.pop(0)
        return [top.joinpath(*parts[:length]) for length in range(len(parts), -1, -1)]

    def _own_groups(self) -> dict[str, str]:
        """The path of our group in each hierarchy, by the names of its controllers. That of v2 names none."""
        groups: dict[str, str] = {}
        for line in _lines(self._root / "proc/self/cgroup"):
            if line.count(":") >= 2:
                _, names, path = line.split(":", 2)
                groups.setdefault(names, path)
        return groups


def _memory_limit(folder: Path) -> Limit | None:
    for files in (_MEMORY_V2, _MEMORY_V1):
        limit = _number(folder / files.limit)
        if limit is None:
            continue
        if not 0 < limit < _NO_LIMIT:
            return None
        used = _number(folder / files.usage) or 0
        reclaimable = _field(folder / "memory.stat", files.cache_field) or 0
        return Limit(limit, max(used - reclaimable, 0), files.source)
    return None


def _cpu_limit_v2(folder: Path) -> Limit | None:
    quota = _number(folder / "cpu.max")
    if not quota:
        return None
    period = _number(folder / "cpu.max", index=1) or _DEFAULT_PERIOD
    microseconds = _field(folder / "cpu.stat", "usage_usec") or 0
    return Limit(quota / period, microseconds / 1e6, "cgroup v2")


def _cpu_limit_v1(folder: Path, usage_folder: Path) -> Limit | None:
    quota = _number(folder / "cpu.cfs_quota_us")
    if not quota:
        return None
    period = _number(folder / "cpu.cfs_period_us") or _DEFAULT_PERIOD
    nanoseconds = _number(usage_folder / "cpuacct.usage") or 0
    return Limit(quota / period, nanoseconds / 1e9, "cgroup v1")


def _lines(path: Path) -> list[str]:
    with contextlib.suppress(OSError, ValueError):
        return path.read_text().splitlines()
    return []


def _number(path: Path, index: int = 0) -> int | None:
    """The number that is the file's word at `index`. None for "max", -1 and a missing file."""
    words = " ".join(_lines(path)).split()
    return int(words[index]) if len(words) > index and words[index].isdecimal() else None


def _field(path: Path, name: str) -> int | None:
    """The number in a line of the form `name number`."""
    for line in _lines(path):
        key, _, value = line.partition(" ")
        if key == name and value.strip().isdecimal():
            return int(value)
    return None
