"""Real parts of a cluster's node: limits on memory and CPU, and a network filesystem that can freeze. All need root."""

import contextlib
import os
import shutil
import signal
import subprocess
from pathlib import Path

from harness.jobs import wait_until

CAN_MOUNT = os.geteuid() == 0 and os.path.exists("/dev/fuse") and bool(shutil.which("bindfs"))


class Mount:
    """A FUSE view of `backing`. While its server is stopped, every access to it blocks."""

    def __init__(self, folder):
        self.path, self.backing = folder / "mount", folder / "backing"
        self.path.mkdir()
        self.backing.mkdir()
        self._server = subprocess.Popen(["bindfs", "-f", "--no-allow-other", self.backing, self.path])
        wait_until(self.path.is_mount, 30)

    def freeze(self):
        self._server.send_signal(signal.SIGSTOP)

    def thaw(self):
        self._server.send_signal(signal.SIGCONT)

    def close(self):
        self.thaw()
        subprocess.run(["umount", "--lazy", self.path], check=True)
        self._server.kill()
        self._server.wait()


def _own_cgroup(controller):
    """Version 1 only: in version 2, a group that has processes can give its children no limit."""
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(",") and os.access(folder := f"/sys/fs/cgroup/{controller}{path}", os.W_OK):
            return Path(folder)
    return None


CAN_LIMIT_MEMORY = _own_cgroup("memory") is not None
CAN_LIMIT_CPU = _own_cgroup("cpu") is not None


def memory_limit(megabytes):
    return _limit("memory", limit_in_bytes=f"{megabytes}M")


def cpu_limit(cpus):
    """The group goes before other processes. Otherwise a busy machine gives it less than its quota."""
    return _limit("cpu", cfs_quota_us=round(cpus * 100_000), shares=100_000)


@contextlib.contextmanager
def _limit(controller, **settings):
    """Yields the words that run a command within the limit."""
    (group := _own_cgroup(controller) / f"fkat-test-{os.urandom(4).hex()}").mkdir()
    try:
        for name, value in settings.items():
            (group / f"{controller}.{name}").write_text(str(value))
        yield ["sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"', group]
    finally:
        wait_until(lambda: not (group / "cgroup.procs").read_text())
        group.rmdir()
