"""`Run` as plugins use it: what the run is, how to report to it, and what it does for them."""

import os
import signal
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NoReturn

import attrs

from fkat_core._bridge import Bridge
from fkat_core._engine.budget import Budget
from fkat_core._engine.driver import Driver
from fkat_core._engine.progress import Activity
from fkat_core._engine.step_feed import StepFeed
from fkat_core._engine.trials import Trials
from fkat_core._events import Artifact, Crash, Finding, Phase, Stage, Status, Stop
from fkat_core._plugins.guard import behind_callers_guard, caller_of, calling
from fkat_core._runtime.lifetime import Lifetime
from fkat_core._runtime.session import Session
from fkat_core._store import layout
from fkat_core._store.evidence import Evidence
from fkat_core._store.reader import RunFolder
from fkat_core._summary.status import crashes_of, current_processes
from fkat_core._system.shared_state import GRACE, IDLE, MOVED, SINCE
from fkat_core._system.stacks import Frame
from fkat_core._system.timers import Timer

_MOST_RANKS_THAT_READ = 128


class RunServices:
    """The half of `Run` that is for plugins."""

    def __init__(self, model: Any, settings: Mapping[str, object]) -> None:
        self._model = model
        self._lifetime = Lifetime(self, settings)

    @property
    def _session(self) -> Session:
        return self._lifetime.session

    # What the run is

    @property
    def id(self) -> str:
        """The name of the run's folder, the same on every rank."""
        return self.folder.name

    @property
    def folder(self) -> Path:
        """The run folder."""
        return self._session.writer.run_folder

    @property
    def process_folder(self) -> Path:
        """This process's own part of the run folder or, while that is staged, of the local copy."""
        return self._session.writer.folder

    @property
    def rank(self) -> int:
        """This process's rank in the whole job."""
        return self._session.place.rank

    @property
    def local_rank(self) -> int:
        """This process's rank on its node."""
        return self._session.place.local_rank

    @property
    def world_size(self) -> int:
        """The number of ranks."""
        return self._session.place.world_size

    @property
    def step(self) -> int:
        """The last completed training step."""
        return self._session.progress.training.step

    @property
    def trials(self) -> Trials:
        """Which of several models in a row is training."""
        return self._session.trials

    @property
    def stage(self) -> Stage | None:
        """The innermost stage that is open."""
        return self._session.progress.stage

    @property
    def status(self) -> Status:
        """How the run is going in this process."""
        return self._session.outcome.status

    @property
    def crash(self) -> Crash | None:
        """This rank's crash. None if it has had none, or has recovered."""
        return self._session.outcome.crash

    def culprit(self) -> Crash | None:
        """Return the crash that made the job fail, as far as this node's folder tells. It may be this rank's own.

        None if no crash is known, or the first says only that another rank did not answer.
        Above 128 ranks, only this rank's crash is considered.
        """
        # Every rank asks this at once, which a large job's filesystem should be spared.
        folder = self.read_folder() if 1 < self.world_size <= _MOST_RANKS_THAT_READ else None
        known = crashes_of(current_processes(folder), self._session.plugins) if folder else []
        first = known[0] if known else self.crash
        return None if first is None or first.lost_a_peer else first

    @property
    def closing(self) -> bool:
        """The run is ending, and sinks are making their last deliveries."""
        return self._session.outcome.closing

    @property
    def reopened(self) -> bool:
        """This is not the training process, but a watcher or `fkat sync` that acts for it."""
        return self._session.reopened

    @property
    def is_large(self) -> bool:
        """The job has more than 16 ranks."""
        return self._session.is_large

    @property
    def has_tracker(self) -> bool:
        """A sink with `is_tracker` has a destination."""
        return any(sink.is_tracker for sink in self._session.plugins.sinks())

    @property
    def thins_trackers(self) -> bool:
        """The job is so large that a sink with `is_tracker` should make no key or file for each rank."""
        return self._session.thins_trackers

    @property
    def bridge(self) -> Bridge:
        """The training framework: its model, optimizers and loggers."""
        return self._session.progress.bridge or Bridge(self._model)

    @property
    def driver(self) -> Driver:
        """What a bridge reports steps and phases to."""
        return self._session.driver

    @property
    def budget(self) -> Budget:
        """What a plugin may spend on work that nobody has asked for."""
        return self._session.budget

    @property
    def plugins(self) -> list[str]:
        """The names of the active plugins, without the built-in ones."""
        return [plugin.name for plugin in self._session.plugins.active()]

    @property
    def hook(self) -> Any:
        """pluggy's hook callers, for hooks that plugins have added."""
        return self._session.plugins.hook

    @property
    def tags(self) -> Mapping[str, str]:
        """The tags set by this process, by `fkat tag`, and at a tracker whose tags are watched."""
        return self._session.record.tags

    @property
    def latest_metrics(self) -> dict[str, float]:
        """The last value of each metric that this process has recorded."""
        return dict(self._session.writer.latest)

    @property
    def artifacts(self) -> list[Artifact]:
        """This process's artifacts, oldest first."""
        record = self._session.record
        listed = list(record.artifacts.values())
        return [attrs.evolve(artifact, path=record.writer.artifacts / artifact.key) for artifact in listed]

    @property
    def findings(self) -> list[Finding]:
        """The latest version of each of this process's findings, without those that were withdrawn."""
        return self._session.record.findings.standing()

    def files(self) -> list[Path]:
        """All that this process has put in the run folder, in the order in which to copy it."""
        return self._session.record.files()

    def read_folder(self) -> RunFolder | None:
        """A reader of the run folder, or None while its filesystem does not answer. Not for the training thread."""
        return RunFolder(self.folder) if self._session.writer.catch_up() else None

    def activity(self) -> Activity:
        """What the training thread is doing at this moment."""
        return self._session.progress.activity()

    @property
    def seconds_still(self) -> float:
        """For how long nothing has moved: no phase has begun, and no plugin has called `note_movement`."""
        progress = self._session.progress
        shared = self._session.shared.values
        return progress.clock() - max(progress.step_began, shared[SINCE], shared[MOVED])

    @property
    def is_idle(self) -> bool:
        """No stage is open, or a plain loop has been left. So training may be over, and a silence is no hang."""
        return self.stage is None or bool(self._session.shared.values[IDLE])

    def step_feed(self) -> StepFeed:
        """A reader of completed steps, at no cost to the training thread."""
        return StepFeed(self.driver)

    # Reporting. All of it is safe on any thread.

    def log_metrics(self, values: Mapping[str, object], step: int | None = None) -> None:
        """Record metrics, by default at the training step in progress.

        A value that is not a single number is left out, with a warning.
        """
        self._session.record.add_metrics(values, self._session.progress.training_step if step is None else step)

    def offer_metrics(self, values: Mapping[str, float], step: int, time: float) -> None:
        """Record metrics that nobody logged, such as the loss, as seen at this `time.time()`.

        A name that has been given to `log_metrics` is left out.
        """
        self._session.record.add_automatic_metrics(values, step, time)

    def hold_loss(self, value: float, step: int, time: float) -> None:
        """Keep a batch's loss where the watcher can record it if the process dies.

        It is dropped once `offer_metrics` has recorded a `loss` with this time or a later one.
        """
        self._session.record.hold_loss(value, step, time)

    def add_provenance(self, **facts: object) -> None:
        """On rank 0: add JSON values to the summary's `provenance`, which says what the job ran as and on."""
        self._session.writer.event("provenance", **facts)

    def set_tags(self, tags: Mapping[str, object]) -> None:
        """Set tags on this process. Values are kept as text, and an empty one clears its tag."""
        self._session.scheduler.set_tags(self._session.record.add_tags(tags))

    def log_artifact(
        self, key: str, content: bytes | str | os.PathLike[str], to_trackers: bool = True
    ) -> Artifact | None:
        """Keep bytes, or a copy of a file, as `artifacts/<key>`, replacing any that has this key.

        Returns None, after a warning, if there is no room. A key that leaves the folder raises ValueError.
        Without `to_trackers`, it goes only to sinks that are no experiment trackers.
        """
        plugin = calling.get()
        crash = self.crash
        stage = crash.stage if crash else self.stage
        return self._session.record.add_artifact(
            content if isinstance(content, bytes) else Path(content),
            layout.checked_key(key),
            plugin=plugin.name if plugin else "user",
            stage=stage or "train",
            step=crash.step if crash else self._session.progress.training_step,
            to_trackers=to_trackers,
        )

    def add_finding(self, finding: Finding) -> None:
        """Record a diagnosis, for the summary and the sinks. A new one is shown too."""
        self._session.record.findings.add(self._session.trials.place(finding), self.world_size)

    def withdraw_finding(self, finding: Finding) -> None:
        """Take back the finding of this process that has the same `identity`, if there is one, and tell the sinks."""
        self._session.record.findings.withdraw(self._session.trials.place(finding))

    def evidence(self) -> Evidence:
        """Return the store for the calling plugin's measurements. Get it in a hook or a timer, and use it anywhere."""
        return self._session.judging.evidence_of(caller_of("evidence").name)

    def judge(self) -> list[Finding]:
        """From a timer: call the plugin's own `judge` on this process's record, and record what has changed."""
        return self._session.judging.judge(caller_of("judge"))

    def note_movement(self) -> None:
        """Say that the job is not hung at this moment, though no step may have ended for a long time."""
        self._session.shared.values[MOVED] = self._session.progress.clock()

    def note_loop_lines(self, lines: Iterable[Frame]) -> None:
        """Give the watcher the source lines of the training loops. It is for a bridge with `has_left_its_loop`.

        The watcher can then tell from a stack dump whether the job has left them, even while the GIL is held.
        """
        self._session.watcher.keep_loop_lines(lines)

    def warn(self, message: str) -> None:
        """Show a message once, under the calling plugin's name, and keep it for the summary."""
        plugin = calling.get()
        self._session.writer.warn(f"{plugin.name}: {message}" if plugin else message)

    # Services for plugins

    def every(self, seconds: float, function: Callable[[], object], own_thread: bool = True) -> Timer:
        """Call a function on a clock, until the run ends or the plugin fails.

        Without `own_thread` it takes turns with other timers on one thread, which costs less. A call may then come
        up to 1.3 s late, and on another thread than the last, as one that is slow or stuck gets its own.
        """
        timers = self._session.timers
        guarded = behind_callers_guard("every", function)
        timer = timers.start(caller_of("every").name, seconds, guarded, own_thread)
        timers.of_plugins.append(timer)
        return timer

    def watch_batches(self, function: Callable[[Any, Any], float | None]) -> Callable[[], None]:
        """Call a function with each batch and its loss, like `on_batch`. Return a function that ends these calls.

        If `function` returns a number of seconds, it is not called again for that long.
        """
        return self._session.plugins.on_batch.add("watch_batches", function, arguments=2, may_rest=True)

    def watch_phases(self, function: Callable[[Phase], object]) -> Callable[[], None]:
        """Call a function on the training thread as each phase begins, which slows every step.

        Return a function that ends these calls.
        """
        return self._session.plugins.on_phase.add("watch_phases", function, arguments=1)

    def watch_wakeups(self, function: Callable[[], object]) -> None:
        """Call a function first thing whenever any timer's thread wakes.

        After native code has held the GIL, only the first thread to get it finds training still on that line.
        """
        self._session.timers.wake_watchers.append(behind_callers_guard("watch_wakeups", function))

    def watch_tags(self, seconds: float) -> None:
        """From `on_start`: have sinks poll their tags at least this often, for `run.tags` on every rank."""
        self._session.publisher.watch_tags(seconds)

    def request_window(self, plugin: str, steps: int, hints: Mapping[str, Any] | None = None) -> bool:
        """Ask a profiler for a window on this rank, at its next free step.

        Return False if it is not active, or already has 16 requests waiting.
        """
        return self._session.scheduler.request(plugin, steps, hints or {}, urgent=False)

    def request_stop(self, reason: str) -> None:
        """Have all ranks stop after one and the same step."""
        self._session.requests.request_stop(reason)
        self._session.requests.agreement.wake()

    @property
    def stop_request(self) -> Stop | None:
        """The stop that was requested, or None. It is set as soon as this rank hears, even while training is stuck."""
        return self._session.outcome.stop or self._session.requests.stop_heard

    def stop_on_signals(self, signals: Iterable[signal.Signals], grace: float) -> None:
        """From `on_start`: make these signals request a stop while a stage is open.

        After one of them, the watcher kills a rank that shows no sign of life for about `grace` seconds.
        """
        for number in signals:
            self._session.requests.signals.want(number)
        self._session.shared.values[GRACE] = grace

    def abort(self, message: str, exit_code: int) -> NoReturn:
        """From a timer: record where training is stuck, let the sinks deliver, and end the process."""
        self._lifetime.shutdown.abort(message, exit_code)

    def share(self, key: str, value: object) -> None:
        """Make a small JSON value known to all ranks, and to later processes of the run. For rare use."""
        self._session.record.share(key, value)
        self.broadcast(key, value)

    def broadcast(self, key: str, value: object) -> None:
        """Like `share`, for news that soon goes stale: only the live ranks hear it, and the record does not keep it."""
        if not self.reopened:
            self._session.requests.agreement.submit({"kind": "shared", "key": key, "value": value})
            self._session.requests.agreement.wake()

    def shared(self, key: str) -> Any:
        """Return the value shared under this key, or None. It may read the run folder, so do not call it every step."""
        return self._session.record.look_up(key, eagerly=self.closing)

    def has_heard(self, key: str) -> bool:
        """Whether a value that was shared under this key has reached this process. It reads no file."""
        return key in self._session.record.shared

    def post(self, key: str, value: object) -> None:
        """Leave this rank's latest JSON value for `collect`. It uses the network, so call it from a timer."""
        self._session.record.posted[key] = value
        self._session.requests.agreement.post(key, value)

    def collect(self, key: str) -> dict[int, Any]:
        """Each rank's latest posted value, by rank. Call it from a timer, and on one rank."""
        posted = self._session.record.posted
        values = self._session.requests.agreement.collect(key)
        if key in posted:
            values[self.rank] = posted[key]
        return values

    def start_watcher(self, command: list[str]) -> None:
        """Start a process that follows this one, and that the core ends after its own last work.

        Its last argument is JSON: see "A watcher process" in docs/plugins.md.
        """
        self._session.watcher.start(command)
