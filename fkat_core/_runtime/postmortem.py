"""Acting for a process that cannot: recording how it died, and delivering what it left undelivered."""

import contextlib
import inspect
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from types import ModuleType

import attrs

from fkat_core._cluster.ranks import Place
from fkat_core._events import Crash
from fkat_core._plugins.loading import import_selected
from fkat_core._plugins.settings import load_recorded
from fkat_core._runtime import identity
from fkat_core._runtime.run import Run
from fkat_core._runtime.session import Session
from fkat_core._store import layout
from fkat_core._store.process import Process
from fkat_core._store.reader import RunFolder
from fkat_core._store.writer import Writer
from fkat_core._system.helpers import dismiss_keeper
from fkat_core._system.last_losses import unwritten_losses
from fkat_core._system.processes import is_alive
from fkat_core._text.messages import SettingsError, say
from fkat_core._window import Capture, Window


def report_crash(
    process_folder: str | os.PathLike[str],
    crash: Crash,
    *,
    deliver: bool = True,
    idle: bool = False,
    losses: int | None = None,
) -> None:
    """Record a death or a hang that was seen from outside, and call `on_crash`.

    If the process has recorded its own crash or end, that stands. `deliver` runs the sinks too, which is needless
    while the process's own threads can. `idle` means that the rank was outside its training loop. It then counts
    as stuck only if other ranks wait for it, and as finished if it is a worker that its owner has killed.
    `losses` is the descriptor that the watcher was given, from which a dead process's loss curve is completed.
    """
    process = Process(Path(process_folder))
    writer = Writer(process.folder)
    crash = attrs.evolve(crash, host=process.host, pid=process.pid)
    if idle and crash.stuck:
        writer.event("idle", **attrs.asdict(crash))
        return
    if losses is not None and not process.is_running and not process.last_event("closing", "dead"):
        _complete_loss_curve(writer, losses, process.last_step or 0)
        writer.close()
    is_news = process.crash is None and not process.last_event("end")
    if is_news and (crash.exit_code == 0 or _is_dismissed(process, crash, idle)):
        status = "stopped" if process.stop else "finished"
        writer.event("closing", status=status, time=crash.time, step=crash.step, stage=crash.stage, phase=crash.phase)
        writer.event("end", status=status)
        is_news = False
    if is_news:
        writer.event("crash", **attrs.asdict(crash))
    if not process.is_running:
        writer.event("dead")
    with _with_its_plugins(Process(process.folder)) as run:
        if is_news:
            run.hook.on_crash(run=run, crash=crash)
        if not process.is_running and not process.last_event("end"):
            run.conclude()
        if deliver:
            run.deliver()


def _complete_loss_curve(writer: Writer, descriptor: int, last_step: int) -> None:
    for loss in unwritten_losses(descriptor):
        if loss.step <= last_step:
            rounded = float(f"{loss.value:.7g}")
            writer.metrics({"loss": rounded}, loss.step, time=round(loss.time, 3), auto=1)


def _is_dismissed(process: Process, crash: Crash, idle: bool) -> bool:
    """Whether it is a worker that was ended because its work was done."""
    if process.in_pool and crash.signal == "SIGTERM":  # which is how a pool ends its workers
        return True
    is_killed = crash.cause != "oom" and crash.signal in ("SIGTERM", "SIGKILL")
    return idle and is_killed and bool(process.info.get("is_worker")) and not _owner_was_killed_too(process)


def _owner_was_killed_too(process: Process) -> bool:
    """Whether the worker's parent is dead too, as after a preemption between two epochs.

    Under `fkat run` this is always False, as the command's exit status decides instead.
    """
    return identity.LAUNCH_LIST not in os.environ and not is_alive(int(process.info.get("parent", 0)), None)


def report_recovery(process_folder: str | os.PathLike[str]) -> None:
    """Withdraw a hang, as the process has moved on."""
    folder = Path(process_folder)
    crash = Process(folder).crash
    was_stuck = crash is not None and crash.cause == "hang"
    Writer(folder).event("recovered", cause="hang" if was_stuck else "idle")
    process = Process(folder)
    if was_stuck and process.crash is None:
        with _with_its_plugins(process) as run:
            run.hook.on_recover(run=run)


def announce_crash(process_folder: Path) -> None:
    """Tell the plugins and the sinks of the crash in a closed record, if it has one.

    Call it only for a crash that they have not seen, as it does not check.
    """
    process = Process(process_folder)
    if process.crash:
        with _with_its_plugins(process) as run:
            run.hook.on_crash(run=run, crash=process.crash)
            run.deliver()


def make_reports(run_folder: str | os.PathLike[str]) -> list[str]:
    """Make the reports that the run's processes left unmade when they ended, with the profilers installed here.

    Returns the profilers whose reports stay unmade, after saying why.
    """
    processes = RunFolder(run_folder).processes
    ended = [process for process in processes if not process.alive and not process.awaits_watcher]
    read_only: set[str] = set()
    for process in ended:
        unmade = _profilers_with_captures(process)
        if not os.access(process.folder, os.W_OK):
            read_only |= unmade
        elif unmade:
            try:
                with contextlib.closing(_ReopenedRun(process, None, unmade)) as run:
                    run.make_reports()
            except SettingsError as problem:  # which must keep nobody from reading the rest
                say(f"the profilers' reports stay unmade: {problem}")
    if read_only:
        say(
            f"the reports of {', '.join(sorted(read_only))} stay unmade, as {run_folder} is read-only. "
            "Copy it to where you can write, and use the copy."
        )
    return sorted({name for process in ended for name in _profilers_with_captures(process)})


def _profilers_with_captures(process: Process) -> set[str]:
    return {window.plugin for window in Capture.all_in(process.folder / layout.CAPTURES)}


def sync(process: Process, deadline: float, arguments: Mapping[str, object] | None = None) -> dict[str, str | None]:
    """Deliver an ended process's record. Return what went wrong, or None, for each sink with a destination."""
    with contextlib.closing(_ReopenedRun(process, {"exit_deadline": deadline, **(arguments or {})}, None)) as run:
        return run.deliver()


class _ReopenedRun(Run):
    """Another process's run, rebuilt from its record. It loads the plugins in `only`, or else as the settings say."""

    def __init__(self, process: Process, arguments: Mapping[str, object] | None, only: Collection[str] | None) -> None:
        super().__init__()
        self._process = process
        settings = load_recorded(process, arguments, only)
        place = Place(process.rank, process.local_rank, process.world_size)
        writer = Writer(process.folder)
        writer.job_has_ended = not process.alive
        self._lifetime.session = Session(settings, import_selected(settings), place, writer, {"run": self})
        self._session.restore(process)
        if not process.alive:
            self._session.reporter.salvage(_last_training_step(process))

    def make_reports(self) -> None:
        reporter = self._session.reporter
        plugins = {plugin.name: plugin for plugin in self._session.plugins.active()}
        for window in reporter.leftovers():
            plugin = plugins.get(window.plugin)
            if plugin is None:
                say(f"{window.plugin} is not installed here, so its reports stay unmade.")
                continue
            _keep_own_reports(window, inspect.getmodule(plugin.loaded.target))
            say(f"making the reports of {window.plugin} for rank {self.rank}, up to step {window.last_step}.")
            reporter.make(window)

    def conclude(self) -> None:
        """Have the plugins judge the record, as the process did not live to."""
        self._session.judging.conclude()

    def deliver(self) -> dict[str, str | None]:
        """Send the record to the sinks. Return what went wrong, or None, for each sink with a destination."""
        publisher = self._session.publisher
        sinks = self._session.plugins.sinks()
        self._session.writer.catch_up(self._session.settings.core.exit_deadline)
        for sink in sinks:
            sink.guard("on_start", sink.call, "on_start")
        publisher.start(done={str(name) for event in self._process.events("plugins") for name in event["sinks"]})
        missing = publisher.close(finishes=self.status != "running", forgets=False)
        missing |= {sink.name: "it failed to start" for sink in sinks if sink.failed}
        return {sink.name: missing.get(sink.name) for sink in sinks if sink.active or sink.failed}

    def close(self) -> None:
        self._session.reporter.end_process()
        self._session.writer.close()
        self._session.shared.close()
        self._session.record.last_losses.close()
        dismiss_keeper()


def _last_training_step(process: Process) -> int:
    """Return the training step in which the process crashed, or else the last that it completed."""
    crash = process.crash
    if crash and crash.stage in ("train", None):
        return crash.step
    return process.last_step or 0


def _keep_own_reports(window: Capture, plugin_module: ModuleType | None) -> None:
    """Drop reports whose functions are not the profiler's own or the core's, as the folder may be a stranger's."""
    package = getattr(plugin_module, "__name__", "").partition(".")[0]
    trusted = (f"{package}.", f"{Window.__module__}.")
    file = getattr(plugin_module, "__file__", None)
    own = [report for report in window.reports if f"{report['module']}.".startswith(trusted)]
    window.reports[:] = [report | {"file": file} for report in own]


def _with_its_plugins(process: Process) -> "contextlib.closing[_ReopenedRun]":
    started = process.last_event("plugins")
    return contextlib.closing(_ReopenedRun(process, None, started["active"] if started else None))
