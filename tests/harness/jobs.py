"""Real processes for tests: scripts, gloo ranks and the fkat command."""

import contextlib
import itertools
import json
import os
import signal
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

from fkat_core import RunFolderError, make_reports, summarize

HERE = Path(__file__).parent
PATIENCE = 180
_ports = itertools.count(os.getpid() * 97)


def wait_until(condition, patience=PATIENCE):
    """The condition's first true value."""
    deadline = time.monotonic() + patience
    while True:
        began = time.thread_time()
        if result := condition():
            return result
        assert time.monotonic() < deadline, f"still false after {patience} s"
        # A costly condition would take the CPU from what it waits for.
        time.sleep(min(0.03 + 5 * (time.thread_time() - began), 0.2))


def free_port():
    """Below the range that the kernel hands out, and each xdist worker's own, as it may be bound much later."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:])
    while True:
        port = 10_000 + next(_ports) % 1000 * 20 + worker % 20
        with socket.socket() as listener, contextlib.suppress(OSError):
            listener.bind(("127.0.0.1", port))
            return port


class Zygote:
    _process = None

    def fork(self, job):
        if self._process is None:
            command = [sys.executable, "-P", "-u", str(HERE / "zygote.py")]
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, text=True, cwd=HERE)
        print(json.dumps(job), file=self._process.stdin, flush=True)

    def close(self):
        if self._process:
            self._process.stdin.close()
            self._process.wait()


class Job:
    """A process that leads a process group of its own."""

    def __init__(self, files, popen=None):
        self._files = files
        self._popen = popen
        self.pid = popen.pid if popen else int(wait_until(lambda: self._read(".pid")))

    def _read(self, suffix):
        path = Path(self._files + suffix)
        return path.read_text(errors="replace") if path.exists() else ""

    @property
    def stdout(self):
        return self._read(".out")

    @property
    def stderr(self):
        return self._read(".err")

    @property
    def complaints(self):
        """The lines of stderr, but for our greeting, and for a wait that only a slow machine makes worth announcing."""
        text = self.stderr.partition("nanobind: leaked")[0]  # triton's last words, in a job that spares it its exit
        return [line for line in text.splitlines() if not line.startswith(("fkat: recording", "fkat: waiting"))]

    @property
    def returncode(self):
        """None while it runs, and negative for a signal."""
        return self._popen.poll() if self._popen else int(status) if (status := self._read(".status")) else None

    def wait(self, expect=0, patience=PATIENCE):
        """`expect=None` accepts any exit status."""
        with contextlib.suppress(AssertionError):
            wait_until(lambda: self.returncode is not None, patience)
        assert self.returncode is not None, f"still running after {patience} s\n{self.stderr[-4000:]}"
        assert expect in (None, self.returncode), f"exit status {self.returncode}\n{self.stderr[-4000:]}"
        return self

    def signal(self, number, group=False):
        (os.killpg if group else os.kill)(self.pid, number)


class Jobs:
    """Keyword arguments in upper case are environment variables. FKAT_PLUGINS has to be asked for.

    Scripts can import `harness.tiny`. By default they are forked from a process that has imported torch and
    Lightning. `fresh=True` starts a new interpreter, which is quicker for a script that needs neither.
    """

    def __init__(self, folder, zygote):
        self.folder = folder
        self.run_folder = folder / "fkat-runs" / "run"
        self._zygote = zygote
        self._numbers = itertools.count()
        self._jobs = []

    def write(self, source, name="train.py"):
        """Write a script. A Path is passed through."""
        if isinstance(source, Path):
            return source
        path, text = self.folder / name, textwrap.dedent(source).lstrip("\n")
        if not path.exists() or path.read_text() != text:
            path.write_text(text)
        return path

    def line(self, marker, name="train.py"):
        """`train.py:41`, for the line that holds the marker."""
        lines = (self.folder / name).read_text().splitlines()
        return f"{name}:{next(number for number, line in enumerate(lines, 1) if marker in line)}"

    def start(self, source, *arguments, fresh=False, **env):
        argv = [str(self.write(source)), *map(str, arguments)]
        if fresh:
            return self.start_command(sys.executable, *argv, **env)
        files = self._new_files()
        self._zygote.fork({"argv": argv, "cwd": str(self.folder), "env": self._environment(env), "files": files})
        self._jobs.append(Job(files))
        return self._jobs[-1]

    def run(self, source, *arguments, expect=0, **options):
        return self.start(source, *arguments, **options).wait(expect)

    def start_ranks(self, count, source, *arguments, **options):
        """As an external launcher would: one process for each rank, with the usual variables."""
        script = self.write(source)
        shared = {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count, "GROUP_RANK": 0, "MASTER_PORT": free_port()}
        return [
            self.start(script, *arguments, **{"RANK": rank, "LOCAL_RANK": rank, **shared, **options})
            for rank in range(count)
        ]

    def run_ranks(self, count, source, *arguments, expect=0, **options):
        return [job.wait(expect) for job in self.start_ranks(count, source, *arguments, **options)]

    def start_command(self, *command, **env):
        files = self._new_files()
        with open(files + ".out", "ab") as out, open(files + ".err", "ab") as err:
            popen = subprocess.Popen(
                [str(word) for word in command],
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                cwd=self.folder,
                env=self._environment(env),
                start_new_session=True,
            )
        self._jobs.append(Job(files, popen))
        return self._jobs[-1]

    def start_fkat(self, *arguments, **env):
        return self.start_command(sys.executable, "-m", "fkat_core", *arguments, **env)

    def fkat(self, *arguments, expect=0, **env):
        return self.start_fkat(*arguments, **env).wait(expect)

    def summary(self, folder=None):
        return summarize(folder or self.run_folder)

    def wait_for(self, condition, folder=None):
        """The first summary for which the condition holds."""

        def check():
            with contextlib.suppress(RunFolderError):
                summary = self.summary(folder)
                return condition(summary) and summary

        return wait_until(check)

    def artifacts(self, plugin, suffix="", **where):
        """A plugin's artifacts' paths, by step, as after `fkat report`. `where` filters by stage, step or rank."""
        make_reports(self.run_folder)
        listed = [a for a in self.summary()["artifacts"] if a["plugin"] == plugin and where.items() <= a.items()]
        return [self.run_folder / artifact["path"] for artifact in listed if artifact["path"].endswith(suffix)]

    def survivors(self):
        """The processes that this test has started, directly or not, and that are still running."""
        found, leaders = [], {job.pid for job in self._jobs}
        mark = b"\0HARNESS_FOLDER=" + os.fsencode(self.folder) + b"\0"
        for pid in psutil.pids():
            with contextlib.suppress(psutil.Error, OSError):
                # A forked job's environment still reads as the zygote's, but it has a session of its own.
                is_ours = os.getsid(pid) in leaders or mark in b"\0" + Path(f"/proc/{pid}/environ").read_bytes()
                if is_ours and (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def end_all(self):
        for process in self.survivors() if self._jobs else ():
            with contextlib.suppress(psutil.Error):
                process.send_signal(signal.SIGKILL)
        for job in self._jobs:
            job.wait(None)

    def _new_files(self):
        (self.folder / ".jobs").mkdir(exist_ok=True)
        files = str(self.folder / ".jobs" / str(next(self._numbers)))
        for suffix in (".out", ".err"):
            Path(files + suffix).touch()
        return files

    def _environment(self, given):
        defaults = {
            "FKAT_RUN_ID": "run",
            "_FKAT_LAUNCH_FOLDER": None,
            "_FKAT_OWNER": None,
            "HARNESS_FOLDER": self.folder,
            "PYTHONPATH": HERE.parent,
            "PYTHONUNBUFFERED": 1,
            "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),
        }
        return {name: str(value) for name, value in {**os.environ, **defaults, **given}.items() if value is not None}
