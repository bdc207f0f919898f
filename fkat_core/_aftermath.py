"""Acting for a process that cannot: recording how it died, and delivering what it left undelivered."""

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import attrs

from fkat_core import _config
from fkat_core._events import Crash
from fkat_core._guard import disable
from fkat_core._loading import import_selected
from fkat_core._ranks import Place
from fkat_core._run import Run
from fkat_core._session import Session
from fkat_core._store.reader import Process
from fkat_core._store.writer import Writer


def report_crash(process_folder: str | os.PathLike[str], crash: Crash, *, deliver: bool = True) -> None:
    """Record a death or a hang that was seen from outside, and call `on_crash`.

    If the process had explained itself, its own account stands. `deliver` runs the sinks too, which is
    needless while the process's own threads can.
    """
    process = Process(Path(process_folder))
    writer = Writer(process.folder)
    crash = attrs.evolve(crash, host=process.host, pid=process.pid)
    is_news = process.crash is None and not process.last_event("end")
    is_dismissed = process.in_pool and crash.signal == "SIGTERM"  # which is how a pool ends its workers
    if is_news and (crash.exit_code == 0 or is_dismissed):
        status = "stopped" if process.stop else "finished"
        writer.event("closing", status=status, time=crash.time, step=crash.step, stage=crash.stage, phase=crash.phase)
        writer.event("end", status=status)
        is_news = False
    if is_news:
        writer.event("crash", **attrs.asdict(crash))
    if not process.is_running:
        writer.event("dead")
    with _reopened(Process(process.folder), only_its_plugins=True) as run:
        if is_news:
            run.hook.on_crash(run=run, crash=crash)
        if deliver:
            _deliver(run, process)


def report_recovery(process_folder: str | os.PathLike[str]) -> None:
    """Withdraw a hang, as the process has moved on."""
    Writer(Path(process_folder)).event("recovered", cause="hang")
    if (process := Process(Path(process_folder))).crash is None:
        with _reopened(process, only_its_plugins=True) as run:
            run.hook.on_recover(run=run)


def sync(process: Process, deadline: float, arguments: Mapping[str, object] | None = None) -> dict[str, str | None]:
    """Deliver an ended process's record. Returns, for each sink with a destination, what went wrong."""
    with _reopened(process, {"exit_deadline": deadline, **(arguments or {})}) as run:
        return _deliver(run, process)


@contextlib.contextmanager
def _reopened(
    process: Process, arguments: Mapping[str, object] | None = None, only_its_plugins: bool = False
) -> Iterator[Run]:
    recorded = process.info.get("options")
    settings = _config.load(arguments, recorded if isinstance(recorded, dict) else None)
    if only_its_plugins and (started := process.last_event("plugins")):
        selected = [candidate for name, candidate in settings.known.items() if name in started["active"]]
        settings = attrs.evolve(settings, selected=selected)
    loaded, broken = import_selected(settings)
    writer = Writer(process.folder)
    for name, error in broken.items():
        disable(writer, name, error, "while being imported")
    run = Run()
    place = Place(process.rank, process.local_rank, process.world_size)
    session = run._started = Session(run, settings, loaded, place, writer)
    try:
        session.restore(process)
        if not process.alive:
            session.reporter.salvage(process.crash.step if process.crash else process.last_step or 0)
        yield run
    finally:
        writer.close()
        session.pulse.close()


def _deliver(run: Run, process: Process) -> dict[str, str | None]:
    session = run._session
    sinks = [plugin for plugin in session.plugins.active() if plugin.is_sink]
    for sink in sinks:
        sink.guard("on_start", functools.partial(sink.call, "on_start", run=run))
    # A sink that took part and left no cursor has had everything.
    session.start_publisher(done={str(name) for event in process.events("plugins") for name in event["sinks"]})
    missing = session.close_publisher(finishes=run.status != "running")
    missing |= {sink.name: "it failed to start" for sink in sinks if sink.failed}
    return {sink.name: missing.get(sink.name) for sink in sinks if sink.active or sink.failed}
