"""Follows one rank from outside, through shared memory and its process id.

It runs as a script on the standard library alone, which is why it is one file. Whatever it sees, it hands to
`_explain`, a separate process that loads fkat and the sinks. `Watcher`, at the end, is the place to begin.
"""

import collections
import contextlib
import ctypes
import fcntl
import json
import math
import mmap
import os
import select
import signal
import struct
import sys
import threading
import time
from typing import Any, NamedTuple

State = dict[str, float]
"""The numbers that the rank keeps in shared memory, by name. `stage` is negative outside all stages."""

# How long a silence may last, in seconds.
SHORTEST_TIMEOUT = 60.0
SLOW_WORK_TIMEOUT = 540.0  # just under NCCL's ten minutes, after which the evidence would be gone
COMPILING_TIMEOUT = 1800.0
_SETTLING_STEPS = 2

# How often we look, in seconds.
_INTERVAL = 0.3
_STEADY_INTERVAL = 1.0
_DUMP_INTERVAL = 0.1
_DYING_INTERVAL = 0.005

_SUSPENDED_AFTER = 30  # seconds between two looks, which mean that we were suspended with the job
_FROZEN_AFTER = 0.5  # of a silence, without a heartbeat
_REAPING_ATTEMPTS = 600  # of 10 ms. Lightning's launcher looks at its ranks every five seconds
_IDLE_BY_ITS_STACK = 0.5  # the value of `idle` that we set ourselves

# Files in a stack that show what the rank is doing.
_COMPILING = (
    "torch/_dynamo/convert_frame",
    "torch/_inductor/compile_fx",
    "torch/utils/cpp_extension",
    "torch/export/",
    "torch/_export/",
    "torch/onnx/",
    "torch/jit/_trace",
    "torch/fx/experimental/",
)
_SAVING = ("torch/serialization", "torch/distributed/checkpoint", "safetensors/")

# Linux's constants, and the positions of fields in what `_stat` returns.
_PIDFD_GET_INFO = 0xC040FF0B
_PIDFD_INFO_EXIT = 8
_PF_EXITING = 4
_STAT_FLAGS = 6
_STAT_START_TIME = 19
_STAT_EXIT_CODE = 49


class HangLimit:
    """Decides how long a silence may last. `setting` is the option `hang_timeout`."""

    def __init__(self, setting: str | float) -> None:
        self._setting = setting
        self._is_off = setting in ("off", 0)
        self._longest: dict[str, float] = collections.defaultdict(float)  # by the kind of work
        self._steps_by_stage: dict[float, float] = {}
        self._steps_done = 0.0

    def observe(self, state: State, silence: float, phase: str = "", stack: str = "") -> None:
        """Learn from a silence that has ended. The other arguments are as they were during it.

        Each kind of work has its own longest silence, as a long save says nothing about steps.
        """
        work = self._kind_of_work(state, phase, stack)
        self._longest[work] = max(self._longest[work], silence)

    def count(self, state: State) -> None:
        """Add the steps since the last call to the current stage."""
        stage = state["stage"]
        if stage >= 0:
            new_steps = state["steps_done"] - self._steps_done
            self._steps_by_stage[stage] = self._steps_by_stage.get(stage, 0) + new_steps
        self._steps_done = state["steps_done"]

    def is_training_over(self, state: State) -> bool:
        return state["stage"] < 0 and bool(self._steps_by_stage or self._steps_done)

    def has_stopped_moving(self, state: State, now: float) -> bool:
        """Whether a wait that is about to time out is a hang. It is not while the awaited rank is known to move."""
        if self._is_off:
            return False
        shortest = SHORTEST_TIMEOUT
        if not isinstance(self._setting, str):
            shortest = min(self._setting, SHORTEST_TIMEOUT)
        return state["moved"] <= state["since"] or now - state["moved"] > shortest / 2

    def limit(self, state: State, phase: str, stack: str, stuck: str = "") -> float:
        """The seconds that the present silence may last.

        `stuck` is what the rank says of its collectives: `deadlock`, `timeout` or nothing.
        """
        if self._is_off:
            return math.inf
        if self.is_training_over(state) and not stuck:
            return math.inf  # what a script does after training is its own business
        if not isinstance(self._setting, str):
            is_starting = not self._steps_done and stuck != "deadlock"
            return 10 * self._setting if is_starting else self._setting
        if stuck == "deadlock":
            return SHORTEST_TIMEOUT
        return self._learnt_limit(self._kind_of_work(state, phase, stack))

    def _learnt_limit(self, work: str) -> float:
        least_by_work = {"steps": SHORTEST_TIMEOUT, "compiling": COMPILING_TIMEOUT}
        least = least_by_work.get(work, SLOW_WORK_TIMEOUT)
        usual = min(10 * self._longest["steps"], SLOW_WORK_TIMEOUT)
        return max(least, usual, 2 * self._longest["steps"], 2 * self._longest[work])

    def _kind_of_work(self, state: State, phase: str, stack: str) -> str:
        if _passes_through(stack, _COMPILING) or state["stage"] < 0:
            return "compiling"
        if phase == "checkpoint" or _passes_through(stack, _SAVING):
            return "saving"
        if self._steps_by_stage.get(state["stage"], 0) < _SETTLING_STEPS:
            return "settling"
        return "steps"


class _SharedMemory:
    """The memory that we share with the rank: its numbers, then its last stack, then the signals that it has caught."""

    def __init__(self, target: dict[str, Any]) -> None:
        self._descriptor: int = target["pulse"]
        self._fields: list[str] = target["pulse_fields"]
        self._numbers = struct.Struct(f"{len(self._fields)}d")
        self._stack_bytes: int = target["pulse_stack_bytes"]
        self._size = self._numbers.size + self._stack_bytes
        self._memory = mmap.mmap(self._descriptor, self._size)

    def state(self) -> State:
        return dict(zip(self._fields, self._numbers.unpack_from(self._memory), strict=True))

    def write(self, field: str, value: float) -> None:
        struct.pack_into("d", self._memory, 8 * self._fields.index(field), value)

    def last_stack(self) -> str:
        return self._memory[self._numbers.size :].decode(errors="replace").strip("\0\n")

    def write_last_stack(self, stack: str) -> None:
        innermost = stack.encode()[-self._stack_bytes :]
        self._memory[self._numbers.size :] = innermost.ljust(self._stack_bytes, b"\n")

    def has_caught(self, signal_mask: int) -> bool:
        """Whether the rank has caught a signal in the mask. It notes all that Python handles, even SIGCHLD."""
        caught = os.pread(self._descriptor, os.fstat(self._descriptor).st_size, self._size)
        return any(signal_mask & (1 << number) for number in set(caught))


class _RankProcess:
    """The rank's process as the kernel shows it to one that is not its parent."""

    def __init__(self, target: dict[str, Any]) -> None:
        self.seen_alive_at = 0.0
        self._pid: int = target["pid"]
        self._pidfd: int | None = target["pidfd"]
        self._start_time: int | None = target["mark"]
        self._lifeline: int = target["lifeline"]
        self._early_status: int | None = None
        self._woken, wake = os.pipe()
        if sys.platform == "linux":
            threading.Thread(target=self._hold_the_lifeline, args=[wake], daemon=True).start()

    def wait_for_death(self, seconds: float) -> bool:
        """Wait up to `seconds` for the rank to die, and return whether it is dead."""
        now = time.monotonic()
        if self._is_dead():
            return True
        self.seen_alive_at = now
        descriptors = [self._woken, self._pidfd] if self._pidfd else [self._woken]
        ready, _, _ = select.select(descriptors, [], [], seconds)
        if self._woken in ready:
            os.read(self._woken, 1)
        return self._is_dead()

    def is_suspended(self) -> bool:
        return _stat(self._pid)[:1] in ([b"T"], [b"t"])

    def kill(self) -> None:
        """Kill the rank and its DataLoader workers, as a stuck worker would never notice that its parent is gone."""
        if self.wait_for_death(0):
            return
        for pid in (self._pid, *self._workers()):
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        self.wait_for_death(5)

    def exit_status(self) -> int | None:
        """The dead rank's exit code, negative for a signal, or None if it cannot be found.

        Only a parent can wait for it. A zombie shows it in /proc and, since Linux 6.15, a pidfd keeps it.
        """
        for attempt in range(_REAPING_ATTEMPTS):
            fields = _stat(self._pid)
            status = self._early_status or _zombies_status(fields)
            if status is None:
                status = self._status_in_pidfd()
            if status is not None:
                return status
            is_zombie = fields[:1] == [b"Z"]
            if attempt >= 50 and not is_zombie:
                break
            time.sleep(0.01)
        return None

    def _status_in_pidfd(self) -> int | None:
        if self._pidfd is None:
            return None
        info = bytearray(struct.pack("Q56x", _PIDFD_INFO_EXIT))
        with contextlib.suppress(OSError):
            fcntl.ioctl(self._pidfd, _PIDFD_GET_INFO, info)
            mask, status = struct.unpack("Q52xi", info)
            if mask & _PIDFD_INFO_EXIT:
                return os.waitstatus_to_exitcode(status)
        return None

    def _is_dead(self) -> bool:
        if self._pidfd is not None:
            ready, _, _ = select.select([self._pidfd], [], [], 0)
            return bool(ready)
        if self._start_time is None:  # there is no /proc
            return not _exists(self._pid)
        fields = _stat(self._pid)
        if not fields or fields[0] in b"ZX":
            return True
        return int(fields[_STAT_START_TIME]) != self._start_time  # another process has its id

    def _workers(self) -> list[int]:
        own_command = _read(self._pid, "cmdline")
        workers = []
        for child in _children_of(self._pid):
            command = _read(child, "cmdline")
            if command == own_command or b"--multiprocessing-fork" in command:
                workers.append(child)
        return workers

    def _hold_the_lifeline(self, wake: int) -> None:
        """Wait for a mutex that the rank holds, then read the rank's exit status and wake the main thread.

        We get the mutex as the rank begins to die, which leaves time to read its status before its parent does.
        """
        memory = mmap.mmap(self._lifeline, mmap.PAGESIZE)
        libc = ctypes.CDLL(None)
        mutex = ctypes.byref(ctypes.c_char.from_buffer(memory))
        libc.pthread_mutex_lock(mutex)
        fields = _stat(self._pid)
        self._early_status = _zombies_status(fields)
        libc.pthread_mutex_unlock(mutex)
        # Before Linux 5.3 there is no pidfd to wake us.
        while _is_exiting(fields) and not self._is_dead():
            time.sleep(_DYING_INTERVAL)
        os.write(wake, b"!")


class _OomKills:
    """Follows the cgroup's count of kills for lack of memory, which is in the file at `path`."""

    def __init__(self, path: str | None) -> None:
        self.path = path
        self._counts = collections.deque([self._count()], maxlen=10)  # one a second
        self._counted_at = time.monotonic()

    def follow(self, now: float) -> None:
        if now - self._counted_at > 1:
            self._counted_at = now
            self._counts.append(self._count())

    def have_risen(self) -> bool:
        earlier = self._counts[0]
        latest = self._count()
        return earlier is not None and latest is not None and latest > earlier

    def _count(self) -> int | None:
        if self.path is None:
            return None
        with contextlib.suppress(OSError, ValueError), open(self.path) as file:
            for line in file:
                if line.startswith("oom_kill "):
                    return int(line.split()[1])
        return None


class _Explainer:
    """Runs `_explain` for each report, one at a time."""

    def __init__(self, target: dict[str, Any]) -> None:
        self._target = target
        self._pid: int | None = None

    def start(self, seen: dict[str, Any]) -> None:
        self.wait()
        arguments = [json.dumps(self._target), json.dumps(seen)]
        command = [sys.executable, "-P", "-m", "fkat_crash._explain", *arguments]
        self._pid = os.posix_spawn(sys.executable, command, os.environ)

    def wait(self, patience: float = 600) -> None:
        deadline = time.monotonic() + patience
        while self._pid and time.monotonic() < deadline:
            ended, _ = os.waitpid(self._pid, os.WNOHANG)
            if ended:
                self._pid = None
            time.sleep(0.01)


class _Hang(NamedTuple):
    """A silence that has been reported, and not yet withdrawn."""

    state: State
    silence: float
    is_in_a_collective: bool


class Watcher:
    """Looks at the rank until it is dead, and reports each hang, each recovery and the death.

    `options` come from the plugin, and `target` is the core's description of the rank.
    """

    def __init__(self, options: dict[str, Any], target: dict[str, Any]) -> None:
        self._options = options
        self._target = target
        self._oom_kills = _OomKills(options["oom"])
        self._shared = _SharedMemory(target)
        self._rank = _RankProcess(target)
        self._explainer = _Explainer(target)
        self._hang_limit = HangLimit(options["timeout"])

        self._interval = _INTERVAL
        self._last_state = self._shared.state()
        self._looked_at = time.monotonic()
        self._quiet_since = self._looked_at
        self._stack_in_silence = ""
        self._hang: _Hang | None = None
        self._is_merely_idle = False
        self._signalled_at: float | None = None

    def watch(self) -> None:
        while not self._rank.wait_for_death(self._interval):
            self._look()
        self._report_death()
        self._explainer.wait()

    def _look(self) -> None:
        state = self._shared.state()
        now = time.monotonic()
        self._follow_silence(state, now)
        silence = now - self._quiet_since
        stuck = self._stuck() if silence > 1 else ""
        self._hang_limit.count(state)
        self._oom_kills.follow(now)

        has_recovered = self._notice_recovery(state, now)
        # Idling proves to be a hang once the rank knows that it is stuck in a collective.
        may_be_a_new_hang = self._hang is None or (self._is_merely_idle and bool(stuck))
        if may_be_a_new_hang and not has_recovered:
            is_due = silence > self._limit(state, stuck)
            if is_due and _is_frozen(state, now, silence):
                self._locate_frozen_rank(silence)
                if self._has_moved_since(state):
                    return
                state = self._shared.state()
                is_due = silence > self._limit(state, stuck)
            if is_due or (stuck == "timeout" and self._hang_limit.has_stopped_moving(state, now)):
                self._report_hang(state, silence, stuck)

        if self._hang and not self._is_merely_idle and self._options["abort"]:
            self._abort_if_due(state, now - self._quiet_since, stuck)
        self._kill_if_stop_is_overdue(state, now)

        has_just_moved = self._quiet_since == now
        self._interval = _STEADY_INTERVAL if state["steady"] and has_just_moved else _INTERVAL
        self._last_state = state
        self._looked_at = time.monotonic()

    def _follow_silence(self, state: State, now: float) -> None:
        """Begin a new silence if the rank has moved. Otherwise keep the stack that shows what it is doing."""
        has_moved = _last_movement(state) != _last_movement(self._last_state)
        if has_moved or now - self._looked_at > _SUSPENDED_AFTER:
            if self._hang is None:
                silence = now - self._quiet_since
                phase = self._phase(self._last_state)
                self._hang_limit.observe(self._last_state, silence, phase, self._stack_in_silence)
            self._quiet_since = now
            self._stack_in_silence = ""
        is_work_known = _passes_through(self._stack_in_silence, _COMPILING + _SAVING)
        if now - self._quiet_since > 1 and not is_work_known:
            self._stack_in_silence = self._shared.last_stack()

    def _notice_recovery(self, state: State, now: float) -> bool:
        """Withdraw a reported hang that has ended. Returns whether there was one."""
        hang = self._hang
        if hang is None:
            return False
        if _has_moved_on(hang.state, state):
            self._hang_limit.observe(hang.state, hang.silence, self._phase(hang.state))
            self._is_merely_idle = False
        elif hang.is_in_a_collective and not self._stuck():  # it has completed after all
            self._quiet_since = now
        else:
            return False
        self._hang = None
        self._report("recovery")
        return True

    def _report_hang(self, state: State, silence: float, stuck: str) -> None:
        self._hang = _Hang(state, silence, is_in_a_collective=bool(stuck))
        # The script may have finished training, so only other ranks can show it to be stuck.
        self._is_merely_idle = bool(state["idle"]) and not stuck
        if self._is_merely_idle:
            self._report("idle", seconds=silence, responds=True)
        else:
            responds = self._dump_stacks(silence)
            self._report("hang", seconds=silence, responds=responds)

    def _report_death(self) -> None:
        died_at = self._time_of_death()
        noted_status = self._shared.state()["exit_code"]
        status = int(noted_status) if noted_status >= 0 else self._rank.exit_status()
        oom = self._oom_kills.path if self._oom_kills.have_risen() else False
        state = self._shared.state()
        # A hang that has ended since our last look would hide the death.
        if self._hang and _has_moved_on(self._hang.state, state):
            self._report("recovery")
        is_over = not self._is_training(state)
        self._report("death", time=died_at, status=status, oom=oom, is_over=is_over)

    def _report(self, kind: str, **details: object) -> None:
        seen = {
            "kind": kind,
            "time": time.time(),
            "state": self._shared.state(),
            "last_stack": self._shared.last_stack(),
            **details,
        }
        self._explainer.start(seen)

    def _abort_if_due(self, state: State, silence: float, stuck: str) -> None:
        """Kill a hung rank once its silence is past the limit.

        A hang that was reported earlier, for a collective close to its timeout, may still end.
        """
        if silence <= self._limit(state, stuck):
            return
        if not self._is_training(state) and stuck != "deadlock":
            return
        # The other ranks' watchers need a moment to record their stacks, and sinks to tell of the hang.
        if not self._rank.wait_for_death(6) and not self._has_moved_since(state):
            self._kill()

    def _kill_if_stop_is_overdue(self, state: State, now: float) -> None:
        """Kill a rank whose GIL is still held after the grace of a stop signal. Any other stuck rank ends itself."""
        if not state["grace"] or not self._shared.has_caught(int(state["stop_signals"])):
            self._signalled_at = None
            return
        self._signalled_at = self._signalled_at or now
        last_sign = max(self._signalled_at, state["heartbeat"], self._quiet_since)
        if now - last_sign > state["grace"] + 1:
            self._dump_stacks(now - self._quiet_since)
            self._report("overdue", seconds=now - self._signalled_at)
            self._kill()

    def _kill(self) -> None:
        self._explainer.wait(2)
        self._rank.kill()

    def _locate_frozen_rank(self, silence: float) -> None:
        """Dump the stack of a rank whose GIL is held, and note where it is and whether it has left its loop.

        The rank cannot report either itself.
        """
        dumped_before = len(_text_of(self._target["stacks"]))
        if self._dump_stacks(silence):
            return
        self._shared.write("want_stacks", 0)  # or it would speak of a hang once it runs again
        dump = _text_of(self._target["stacks"])[dumped_before:]
        training_stack = _lines_of_thread(dump, self._target["thread"])
        if not training_stack:
            return
        self._shared.write_last_stack("\n".join(training_stack))
        loop_lines = set(_text_of(self._target["loop_lines"]).splitlines())
        dumped_lines = {line.strip() for line in dump.splitlines()}
        # A stack that is too deep ends in dots, which may stand for a loop.
        if loop_lines and dumped_lines.isdisjoint({*loop_lines, "..."}):
            self._shared.write("idle", _IDLE_BY_ITS_STACK)

    def _dump_stacks(self, silence: float) -> bool:
        """Ask the rank to dump its stacks, and return whether it answered or died meanwhile.

        If it did neither, a signal makes the dump. That is safe only then, as no stack can change while Python stands
        still.
        """
        self._shared.write("want_stacks", silence)
        for _ in range(15):
            if self._rank.wait_for_death(_DUMP_INTERVAL) or not self._shared.state()["want_stacks"]:
                return True
        # A suspended rank would take the signal as its threads run on.
        if self._target["dump_signal"] and not self._rank.is_suspended():
            with contextlib.suppress(OSError):
                self._dump_by_signal()
        return False

    def _dump_by_signal(self) -> None:
        path = self._target["stacks"]
        first_size = os.path.getsize(path)
        # To a thread of fkat's, so that the signal interrupts none of the job's system calls.
        os.kill(self._target["dump_thread"], self._target["dump_signal"])
        last_size = first_size
        for _ in range(30):  # until the dump has begun, and has ended
            time.sleep(_DUMP_INTERVAL)
            size = os.path.getsize(path)
            if first_size < last_size == size:
                return
            last_size = size

    def _time_of_death(self) -> float:
        """Estimate when the rank died, which decides the rank to blame.

        That may be well before now, as we may have been starting up, or have had no core.
        """
        state = self._shared.state()
        now = time.monotonic()
        last_sign = max(self._rank.seen_alive_at, state["heartbeat"], state["since"]) or now
        return time.time() - max(now - last_sign - self._interval, 0)

    def _has_moved_since(self, state: State) -> bool:
        return _last_movement(self._shared.state()) != _last_movement(state)

    def _is_training(self, state: State) -> bool:
        return not state["idle"] and not self._hang_limit.is_training_over(state)

    def _limit(self, state: State, stuck: str) -> float:
        return self._hang_limit.limit(state, self._phase(state), self._shared.last_stack(), stuck)

    def _phase(self, state: State) -> str:
        return str(self._target["phases"][int(state["phase"])])

    def _stuck(self) -> str:
        """What the rank says of its collectives: `deadlock`, `timeout` or nothing."""
        return _text_of(self._options["stuck"])


def _has_moved_on(before: State, now: State) -> bool:
    has_begun_a_stage = before["stage"] < 0 <= now["stage"]
    has_stopped_idling = now["idle"] < before["idle"]
    has_worked = now["steps_done"] > before["steps_done"] or now["moved"] > before["moved"]
    return has_begun_a_stage or has_stopped_idling or has_worked


def _last_movement(state: State) -> float:
    """When a phase began or, if later, when the rank or one that it waits for was seen at work."""
    return max(state["since"], state["moved"])


def _is_frozen(state: State, now: float, silence: float) -> bool:
    """Whether the rank's heartbeat has stopped in training, as it does under a held GIL."""
    return not state["idle"] and now - state["heartbeat"] > _FROZEN_AFTER * silence


def _passes_through(stack: str, files: tuple[str, ...]) -> bool:
    return any(file in stack for file in files)


def _lines_of_thread(dump: str, thread: int) -> list[str]:
    """One thread's frames in a dump of faulthandler's, outermost first."""
    _, _, rest = dump.partition(f"{thread:016x} ")
    block, _, _ = rest.partition("\n\n")
    innermost_first = block.splitlines()[1:]
    return innermost_first[::-1]


def _exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True


def _children_of(parent: int) -> list[int]:
    if sys.platform != "linux":
        return []
    pids = [int(name) for name in os.listdir("/proc") if name.isdecimal()]
    return [pid for pid in pids if _stat(pid)[1:2] == [b"%d" % parent]]


def _is_exiting(fields: list[bytes]) -> bool:
    if not fields:
        return False
    return fields[0] == b"Z" or bool(int(fields[_STAT_FLAGS]) & _PF_EXITING)


def _zombies_status(fields: list[bytes]) -> int | None:
    """The exit code in a dying process's `_stat`, or None. Zero gives None, as some kernels always show others that."""
    if len(fields) <= _STAT_EXIT_CODE or not _is_exiting(fields):
        return None
    status = int(fields[_STAT_EXIT_CODE])
    return os.waitstatus_to_exitcode(status) if status else None


def _text_of(path: str) -> str:
    with contextlib.suppress(OSError), open(path, errors="replace") as file:
        return file.read()
    return ""


def _read(pid: int, name: str) -> bytes:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/{name}", "rb") as file:
        return file.read()
    return b""


def _stat(pid: int) -> list[bytes]:
    """The fields of /proc/PID/stat from the third on: the state, the parent, and so forth."""
    return _read(pid, "stat").rpartition(b")")[2].split()


if __name__ == "__main__":
    # Schedulers signal every process of a job, and we have to outlast the trainer.
    for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2"):
        signal.signal(getattr(signal, name), signal.SIG_IGN)
    Watcher(json.loads(sys.argv[1]), json.loads(sys.argv[2])).watch()
