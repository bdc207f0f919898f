"""The run: what a script starts, and what plugins report through."""

import contextlib
import functools
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from types import TracebackType
from typing import Any, NoReturn, Self, TypeVar

from fkat_core import _blame, _config, _opening, _pulse, _ranks, _termination
from fkat_core._bridge import Bridge
from fkat_core._driver import Activity, Driver, StepFeed
from fkat_core._ending import Ending
from fkat_core._events import PHASES, STAGES, Artifact, Crash, Finding, Phase, Stage, Status, Stop
from fkat_core._guard import calling, disable, raised_by_signal_handler
from fkat_core._loading import import_selected
from fkat_core._messages import describe, say, unknown
from fkat_core._plain import PlainLoop
from fkat_core._ranks import Place
from fkat_core._session import Session
from fkat_core._stacks import any_thread_imports
from fkat_core._store import layout
from fkat_core._store.reader import RunFolder
from fkat_core._summary import current_crashes
from fkat_core._timers import Timer

T = TypeVar("T")

_IMPORT_PATIENCE = 20.0

_open_runs: list["Run"] = []
_inherited: list["Run"] = []  # kept, as a profiler's generator would stop and export when it is collected


class Run:
    """Records a job from `with Run() as run:` on.

    Keyword arguments are settings, and outrank the file and the environment: `plugins`, `dir`, `run_id`,
    `config` and the rest of the core's, and a mapping of options under each plugin's name.
    `model` is for the plugins that look into one.
    """

    def __init__(self, *, model: Any = None, **settings: Any) -> None:
        self._model = model
        self._arguments = settings
        self._clock: Callable[[], float] = time.monotonic
        self._started: Session | None = None
        self._is_implicit = False

    def __enter__(self) -> Self:
        if _open_runs and _open_runs[-1]._is_implicit:
            _open_runs[-1]._give_way()
        self._start(_ranks.locate(), _ranks.fresh_run_id(), Bridge(self._model))
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: TracebackType | None) -> None:
        if not self._is_ours():
            return
        self._loop.settle(error, ending=True)
        if error is not None:
            self.driver.fail(error)
        self.finish()
        stop = self._session.stop
        if stop and stop.exit_code and (error is None or (isinstance(error, SystemExit) and not error.code)):
            raise SystemExit(stop.exit_code)

    # For a training loop

    def steps(self, iterable: Iterable[T], stage: Stage = "train", accumulate: int = 1) -> Iterator[T]:
        """Yield the batches, taking every `accumulate` of them as one step. Use it once for each epoch."""
        if stage not in STAGES:
            raise ValueError(unknown("stage", stage, STAGES))
        if accumulate < 1:
            raise ValueError(f"accumulate must be at least 1, not {accumulate}")
        self._join_peers(_ranks.locate(), self.bridge)
        if self.driver.bridge is None or self.driver.bridge.name != Bridge.name:
            self.driver.attach(Bridge(self._model))
        return self._loop.steps(iterable, stage, accumulate)

    @contextlib.contextmanager
    def phase(self, phase: Phase) -> Iterator[None]:
        """Count the block's time as this phase."""
        if phase not in PHASES:
            raise ValueError(unknown("phase", phase, PHASES))
        driver = self.driver
        if driver.bridge and phase in ("forward", "backward", "optimizer"):
            driver.bridge.marked_by_hand, driver.bridge.opening_phase = True, "other"
        before = driver.phase
        driver.mark(phase)
        yield
        driver.mark(before)  # not after an exception, whose report names the phase

    def resume(self, step: int) -> None:
        """Count on from a checkpoint's step."""
        self._join_peers(_ranks.locate(), self.bridge)
        self.driver.resume(step)

    @property
    def should_stop(self) -> bool:
        """True from the same step on every rank. Save a checkpoint and leave the loop."""
        return self._session.stop is not None

    def finish(self) -> None:
        """End the run in this process, and wait for reports and sinks. It is called at exit if need be."""
        if self._is_ours():
            try:
                self._session.finish()
            finally:
                _open_runs.remove(self)
                self._ending.close()

    # What the run is

    @property
    def id(self) -> str:
        return self.folder.name

    @property
    def folder(self) -> Path:
        return self._session.writer.run_folder

    @property
    def process_folder(self) -> Path:
        """This process's own part of the run folder."""
        return self._session.writer.folder

    @property
    def rank(self) -> int:
        return self._session.place.rank

    @property
    def local_rank(self) -> int:
        return self._session.place.local_rank

    @property
    def world_size(self) -> int:
        return self._session.place.world_size

    @property
    def step(self) -> int:
        """The last completed training step."""
        return self.driver._counts["train"].step

    @property
    def stage(self) -> Stage | None:
        return self.driver.stage

    @property
    def status(self) -> Status:
        return self._session.status

    @property
    def crash(self) -> Crash | None:
        return self._session.crash

    def culprit(self) -> Crash | None:
        """The crash that caused this rank's, as far as this node's folder tells. None if it only lost a peer."""
        # Every rank asks this at once, which a large job's filesystem should be spared.
        known = current_crashes(RunFolder(self.folder)) if 1 < self.world_size <= 128 else []
        first = known[0] if known else self.crash
        return None if first is None or _blame.lost_a_peer(first) else first

    @property
    def closing(self) -> bool:
        """The run is ending, and sinks are making their last deliveries."""
        return self._session.closing

    @property
    def reopened(self) -> bool:
        """This is not the training process, but a watcher or `fkat sync` that acts for it."""
        return self._session.reopened

    @property
    def bridge(self) -> Bridge:
        return self.driver.bridge or Bridge(self._model)

    @property
    def driver(self) -> Driver:
        return self._session.driver

    @property
    def plugins(self) -> list[str]:
        """The names of those that are active."""
        return [plugin.name for plugin in self._session.plugins.active()]

    @property
    def hook(self) -> Any:
        """pluggy's hook callers, for hooks that plugins have added."""
        return self._session.plugins.hook

    @property
    def tags(self) -> Mapping[str, str]:
        return self._session.record.tags

    @property
    def artifacts(self) -> list[Artifact]:
        """This process's, oldest first."""
        return list(self._session.record.artifacts.values())

    def files(self) -> list[Path]:
        """All that this process has put in the run folder, in the order in which to copy it."""
        return self._session.record.files()

    def activity(self) -> Activity:
        return self.driver._activity()

    def step_feed(self) -> StepFeed:
        return StepFeed(self.driver)

    # Reporting. All of it is safe on any thread.

    def log_metrics(self, values: Mapping[str, object], step: int | None = None) -> None:
        """By default at the training step in progress. A value that is not one number costs a warning."""
        if step is None:
            step = self.step + (self.driver.in_batch and self.stage == "train")
        self._session.record.add_metrics(values, step)

    def set_tags(self, tags: Mapping[str, object]) -> None:
        self._session.scheduler.set_tags(self._session.record.add_tags(tags))

    def log_artifact(self, key: str, content: bytes | str | os.PathLike[str]) -> Artifact | None:
        """Keep bytes, or a copy of a file, as `artifacts/<key>`, replacing any that has this key.

        Returns None, after a warning, if there is no room. A key that leaves the folder raises ValueError.
        """
        plugin, now = calling.get(), self.activity()
        return self._session.record.add_artifact(
            content if isinstance(content, bytes) else Path(content),
            layout.checked_key(key),
            plugin.name if plugin else "user",
            (self.crash.stage if self.crash else now.stage) or "train",
            self.crash.step if self.crash else self.step + (self.driver.in_batch and now.stage == "train"),
        )

    def add_finding(self, finding: Finding) -> None:
        self._session.record.add_finding(finding)

    def warn(self, message: str) -> None:
        """Show a message once, under the calling plugin's name, and keep it for the summary."""
        plugin = calling.get()
        self._session.writer.warn(f"{plugin.name}: {message}" if plugin else message)

    # Services for plugins

    def every(self, seconds: float, function: Callable[[], object]) -> Timer:
        """Call a function on a clock, on its own thread, until the run ends or the plugin fails."""
        name, guarded = _as_calling_plugin("every", function)
        self._session.timers.append(timer := Timer(name, seconds, guarded, self._session.on_wake))
        return timer

    def watch_phases(self, function: Callable[[Phase], object]) -> None:
        """Call a function on the training thread whenever a phase begins. It is paid for on every step."""
        self.driver._phase_watchers += (_as_calling_plugin("watch_phases", function)[1],)

    def watch_wakeups(self, function: Callable[[], object]) -> None:
        """Call a function first thing whenever any timer's thread wakes.

        After native code has held the GIL, only the first thread to get it finds training still on that line.
        """
        self._session.wake_watchers.append(_as_calling_plugin("watch_wakeups", function)[1])

    def watch_tags(self, seconds: float) -> None:
        """From `on_start`: have sinks poll their tags at least this often, for `run.tags` on every rank."""
        self._session.tag_interval = min(seconds, self._session.tag_interval or seconds)

    def request_window(self, plugin: str, steps: int, hints: Mapping[str, Any] | None = None) -> bool:
        """Ask a profiler for a window on this rank, at its next free step. False if it is not active."""
        return self._session.scheduler.request(plugin, steps, hints or {}, urgent=False)

    def request_stop(self, reason: str) -> None:
        """Have all ranks stop after one and the same step."""
        self._session.steering.request_stop(reason)
        self._session.control.wake()

    @property
    def stop_request(self) -> Stop | None:
        """Set as soon as this rank hears of a stop, even while training is stuck."""
        return self._session.stop or self._session.steering.stop_heard

    def stop_on_signals(self, signals: Iterable[signal.Signals], grace: float) -> None:
        """From `on_start`: during stages, these signals request a stop. `grace` is passed on to the watcher."""
        for number in signals:
            self._session.signals.want(number)
        self._session.pulse.values[_pulse.GRACE] = grace

    def abort(self, message: str, exit_code: int) -> NoReturn:
        """From a timer: record where training is stuck, let the sinks deliver, and end the process."""
        self._session.abort(message, exit_code)

    def share(self, key: str, value: object) -> None:
        """Make a small JSON value known to all ranks, and to later processes of the run. For rare use."""
        self._session.record.share(key, value)
        if not self.reopened:
            self._session.control.submit({"kind": "shared", "key": key, "value": value})
            self._session.control.wake()

    def shared(self, key: str) -> Any:
        """What some process has shared, or None so far. It may read the run folder, so not on every step."""
        return self._session.record.look_up(key, eagerly=self.closing)

    def post(self, key: str, value: object) -> None:
        """Leave this rank's latest JSON value for `collect`. It uses the network, so call it from a timer."""
        self._session.record.posted[key] = value
        self._session.control.post(key, value)

    def collect(self, key: str) -> dict[int, Any]:
        """Each rank's latest posted value, by rank. Call it from a timer, and on one rank."""
        posted = self._session.record.posted
        return self._session.control.collect(key) | ({self.rank: posted[key]} if key in posted else {})

    def start_watcher(self, command: list[str]) -> None:
        """Start a process that follows this one, and that the core ends after its own last work.

        Its last argument is JSON: see "The watcher's brief" in docs/plugins.md.
        """
        self._session.start_watcher(command)

    # The rest is the core's own.

    @property
    def _session(self) -> Session:
        if self._started is None:
            raise RuntimeError("the run has not started: write `with fkat_core.Run() as run:`")
        return self._started

    def _is_ours(self) -> bool:
        return self in _open_runs

    def _start(self, place: Place, proposed_id: str, bridge: Bridge) -> None:
        if self._is_ours():
            raise RuntimeError("this run has already started")
        settings = _config.load(self._arguments)
        loaded, broken = import_selected(settings)
        run_number = _ranks.next_run_number() if place.world_size > 1 else 0
        agreed = _ranks.agree_on_run_id(proposed_id, run_number) if run_number else None
        description = _opening.describe_process(place, loaded)
        writer = _opening.open_writer(settings, settings.core.run_id or agreed or proposed_id, description)
        self._has_own_id = not (settings.core.run_id or agreed)
        for message in settings.warnings:
            writer.warn(message)
        for name, error in broken.items():
            disable(writer, name, error, "while being imported")
        self._started = Session(self, settings, loaded, place, writer, run_number, self._clock)
        self._loop = PlainLoop(self._started)
        self._ending = Ending(self._started)
        if self._is_implicit:
            self._ending.listen()
        _open_runs.append(self)
        _install_process_hooks()
        self.driver.attach(bridge)
        self._started.start()
        if place.rank == 0 and _ranks.LAUNCH_ID not in os.environ:
            say(f"recording to {_shortest(self.folder)}")

    def _join_peers(self, place: Place, bridge: Bridge) -> None:
        """A run that began before `init_process_group` may only now learn its rank, or its run's id."""
        session = self._session
        is_other_rank = (place.rank, place.world_size) != (self.rank, self.world_size)
        moved = is_other_rank or (self._has_own_id and _ranks.store() is not None)
        if moved and place.world_size > 1 and not self.driver._has_begun:
            proposal, metrics, tags = self.id, dict(session.writer.latest), self.tags
            self._give_way()
            self._start(place, proposal, bridge)
            self.log_metrics(metrics)
            self.set_tags(tags)

    def _give_way(self) -> None:
        """End, and leave no trace if nothing has happened yet."""
        session = self._session
        self.finish()
        if not session.driver._has_begun and not session.crash:
            session.discard()


def _as_calling_plugin(service: str, function: Callable[..., object]) -> tuple[str, Callable[..., object]]:
    """The plugin's name, and the function behind its guard."""
    plugin = calling.get()
    if plugin is None:
        raise RuntimeError(f"run.{service} is for plugins, and is called from one of their hooks")
    return plugin.name, lambda *arguments: plugin.active and plugin.guard(f"run.{service}", function, *arguments)


def current_run() -> Run | None:
    """The run that is open in this process, if there is one."""
    return _open_runs[-1] if _open_runs else None


def opted_in() -> bool:
    """Whether bridges should attach by themselves: under `fkat run`, or when FKAT_PLUGINS is set."""
    return _ranks.LAUNCH_ID in os.environ or bool(os.environ.get("FKAT_PLUGINS", "").strip())


def bridge_failed(name: str, error: Exception) -> None:
    """For a bridge whose own code has raised, and that now stands down: one warning, and never an exception."""
    if raised_by_signal_handler(error):
        raise error
    if run := current_run():
        disable(run._session.writer, name, error, "in the bridge")
    else:
        say(f"{name}: disabled after an error in the bridge: {describe(error)}")


@functools.cache
def script_id() -> str:
    """The id that this script proposes for its run. A bridge carries it into processes that it spawns."""
    return _ranks.fresh_run_id()


def script_run(
    bridge: Bridge,
    settings: Mapping[str, Any] | None = None,
    place: Place | None = None,
    proposed_id: str | None = None,
) -> Run:
    """For bridges: the script's run with this bridge attached. It starts if need be, and ends at exit."""
    run, place, step = current_run(), place or _ranks.locate(), 0
    if run and not run._is_implicit:
        run._join_peers(place, bridge)
    elif run:
        now, before = _config.load(settings), run._session.settings
        if place.world_size > run.world_size or (now.core, now.given) != (before.core, before.given):
            same_folder = (now.core.dir, now.core.run_id) == (before.core.dir, before.core.run_id)
            proposed_id, step = run.id if before.core.run_id is None else None, run.step * same_folder
            run._give_way()
            run = None
    if run:
        run.driver.attach(bridge)
        return run
    run = Run(**(settings or {}))
    run._is_implicit = True
    run._start(place, proposed_id or script_id(), bridge)
    if step:
        run.driver.resume(step)
    return run


@functools.cache
def _install_process_hooks() -> None:
    _termination.call_at_exit(_finish_at_exit)
    os.register_at_fork(before=_let_imports_end, after_in_child=_disown_after_fork)


def _finish_at_exit() -> None:
    for run in _open_runs[::-1]:
        trainer = next((t for t in threading.enumerate() if t.ident == run.activity().thread), None)
        if trainer and trainer is not threading.current_thread() and not trainer.daemon:
            trainer.join()
        if run._is_ours():
            run._ending.record()
        with contextlib.suppress(KeyboardInterrupt):  # a second Ctrl-C gives up on reports and sinks
            run.finish()


def _let_imports_end() -> None:
    """A child forked while one of our threads imports a module would wait for ever to import it too."""
    deadline = time.monotonic() + _IMPORT_PATIENCE
    while _open_runs and any_thread_imports("fkat-") and time.monotonic() < deadline:
        time.sleep(0.01)


def _disown_after_fork() -> None:
    for run in _open_runs:
        run._session.after_fork()
        run._ending.close()
    _inherited.extend(_open_runs)
    _open_runs.clear()


def _shortest(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
