"""Acting for a process that cannot: recording how it died, and delivering what it left undelivered."""

import os
from collections.abc import Mapping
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
    is_news = process.crash is None and not process.last_event("end")
    if is_news:
        writer.event("crash", **attrs.asdict(crash))
    if not process.is_running:
        writer.event("dead")
    if is_news or deliver:
        names = [str(name) for event in process.events("plugins") for name in event["active"]]
        _act_for(Process(process.folder), names, crash if is_news else None, deliver)


def report_recovery(process_folder: str | os.PathLike[str]) -> None:
    """Withdraw a hang, as the process has moved on."""
    process = Process(Path(process_folder))
    if process.crash and process.crash.cause == "hang" and not process.last_event("closing"):
        Writer(process.folder).event("recovered")


def sync(process: Process, deadline: float, arguments: Mapping[str, object] | None = None) -> dict[str, str | None]:
    """Deliver an ended process's record. Returns, for each sink with a destination, what went wrong."""
    return _act_for(process, None, None, True, {"exit_deadline": deadline, **(arguments or {})})


def _act_for(
    process: Process,
    names: list[str] | None,
    crash: Crash | None,
    deliver: bool,
    arguments: Mapping[str, object] | None = None,
) -> dict[str, str | None]:
    recorded = process.info.get("options")
    settings = _config.load(arguments, recorded if isinstance(recorded, dict) else None)
    if names is not None:
        settings = attrs.evolve(settings, selected=[settings.known[n] for n in names if n in settings.known])
    loaded, broken = import_selected(settings)
    writer = Writer(process.folder)
    for name, error in broken.items():
        disable(writer, name, error, "while being imported")

    run = Run()
    place = Place(process.rank, process.local_rank, process.world_size)
    session = run._started = Session(run, settings, loaded, place, writer)
    session.restore(process)
    if not process.alive:
        session.reporter.salvage(process.crash.step if process.crash else process.last_step or 0)
    if crash:
        session.plugins.hook.on_crash(run=run, crash=crash)
    try:
        if not deliver:
            return {}
        sinks = [plugin for plugin in session.plugins.active() if plugin.is_sink]
        for sink in sinks:
            sink.guard("on_start", lambda sink=sink: sink.call("on_start", run=run))
        # A sink that took part and left no cursor has had everything.
        session.start_publisher(done={str(name) for e in process.events("plugins") for name in e["sinks"]})
        missing = session.close_publisher(finishes=not process.alive)
        return {sink.name: missing.get(sink.name) for sink in sinks if sink.active} | {
            sink.name: "it failed to start" for sink in sinks if sink.failed
        }
    finally:
        writer.close()
        session.pulse.close()
