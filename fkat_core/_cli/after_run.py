"""What `fkat run` does once the command has ended: it completes the record, and prints the summary."""

import os
import time
from pathlib import Path
from typing import Any, NamedTuple

import attrs

from fkat_core._cluster import ranks
from fkat_core._cluster.ranks import Place
from fkat_core._events import Crash
from fkat_core._plugins import discovery
from fkat_core._plugins.settings import Settings
from fkat_core._runtime import identity
from fkat_core._runtime.postmortem import announce_crash, report_crash
from fkat_core._store import staging
from fkat_core._store.process import Process
from fkat_core._store.reader import RunFolder
from fkat_core._store.writer import Writer
from fkat_core._summary import blame
from fkat_core._summary.data import summarize
from fkat_core._summary.status import crashes_of, current_processes, settled
from fkat_core._summary.text import summary_text
from fkat_core._text.messages import say, write_to_stderr
from fkat_core._text.secrets import redact_command

_OTHER_RANKS = 5.0  # seconds that they get to end in
_NO_STEP = """no training step was seen. {why}
  To mark the steps yourself:
    with fkat_core.Run() as run:
        for batch in run.steps(loader): ..."""


class Launch(NamedTuple):
    settings: Settings
    run_id: str
    command: list[str]
    began: float
    status: int
    told: list[dict[str, Any]]
    """By the job's processes: their folders, and their uncaught exceptions."""


def conclude(launch: Launch) -> None:
    written = [Path(line["staged"]) for line in launch.told if "staged" in line]
    _wait_for_stragglers(written, launch.settings)
    if not all(staging.catch_up(folder, launch.settings.core.exit_deadline) for folder in written):
        say("the run folder is slow to answer. `fkat summary` has the summary once it has caught up.")
        return
    for folder in _told_folders(launch, "subprocess") if not launch.status else ():
        _dismiss_workers(settled(RunFolder(folder.parents[2])), [folder])
    folders = _told_folders(launch, "folder")
    unrecorded = _record_the_unrecorded(launch, folders)
    folders += unrecorded
    for path in dict.fromkeys(folder.parents[2] for folder in folders):
        run = settled(RunFolder(path))
        if not launch.status:
            _dismiss_workers(run, folders)
        ours = [process for process in current_processes(run) if process.folder in folders]
        if ours and path == folders[-1].parents[2]:
            _explain(run, ours, launch)
        for process in ours:
            if process.folder in unrecorded:
                announce_crash(process.folder)
        if _speaks_for_the_job(path, ours):
            summary = summarize(path)
            write_to_stderr("\n" + summary_text(summary))
            if not (any(summary["batches"].values()) or summary["subprocesses"] or launch.status):
                say(_NO_STEP.format(why=_why_no_step()))


def _told_folders(launch: Launch, role: str) -> list[Path]:
    folders = [Path(line[role]) for line in launch.told if role in line]
    return [folder for folder in folders if folder.is_dir()]


def _wait_for_stragglers(folders: list[Path], settings: Settings) -> None:
    """Ranks that are still making reports, and watchers that are still delivering."""
    begun, patience = time.monotonic(), settings.core.report_deadline + settings.core.exit_deadline
    for folder in folders:
        while time.monotonic() - begun < patience:
            process = Process(folder)
            is_leaving = process.last_event("closing") or time.monotonic() - begun < 3
            if not (process.is_running and is_leaving) and not (process.is_watched and not process.is_running):
                break
            time.sleep(0.05)


def _record_the_unrecorded(launch: Launch, folders: list[Path]) -> list[Path]:
    """The ranks that raised before any bridge took them up, or else the command, if it left no record at all."""
    errors = [line for line in launch.told if "stack" in line and launch.status > 0]
    recorded = {int(folder.parent.name) for folder in folders}
    early = {
        Place(int(error["rank"]), 0, int(error["world_size"])): error
        for error in reversed(errors)
        if error["rank"].isdecimal() and error["world_size"].isdecimal() and int(error["rank"]) not in recorded
    }
    run_id = folders[-1].parents[2].name if folders else launch.settings.core.run_id or launch.run_id
    if early or folders:
        return [_record(launch, run_id, place, error) for place, error in early.items()]
    # Tasks of `srun` that were given one run's id would have become its ranks.
    place = ranks.slurm_task() if launch.settings.core.run_id and ranks.locate().world_size == 1 else ranks.locate()
    return [_record(launch, run_id, place, errors[-1] if errors else None)]


def _record(launch: Launch, run_id: str, place: Place, error: dict[str, Any] | None) -> Path:
    description = identity.describe_process(place, []) | {
        "command": redact_command(launch.command),
        "started": launch.began,
    }
    writer = identity.open_writer(launch.settings, launch.settings.core.dir / run_id, description)
    if launch.status:  # so that these hear of the failure, and no sink is taken to have had it
        writer.event("plugins", active=[plugin.name for plugin in launch.settings.selected], sinks=[])
    if error:
        crash = blame.from_traceback(error["message"], error["stack"], rank=place.rank, step=0, time=error["time"])
        writer.event("crash", **attrs.asdict(crash))
    writer.event("end", status="failed" if launch.status else "finished")
    writer.close(launch.settings.core.exit_deadline)
    return writer.folder


def _dismiss_workers(run: RunFolder, folders: list[Path]) -> None:
    """The command has succeeded, so workers that left no word were ended by their owner, as a pool's are."""
    for process in run.processes:
        is_worker = process.in_pool or (process.info.get("is_worker") and not process.last_event("watcher"))
        if is_worker and process.folder in folders and not (process.is_running or process.last_event("end")):
            Writer(process.folder).event("end", status="failed" if process.crash else "finished")


def _explain(run: RunFolder, ours: list[Process], launch: Launch) -> None:
    """We know the exit status, which the job's own record may lack."""
    status = launch.status
    command = next((process for process in reversed(ours) if process.info.get("parent") == os.getpid()), None)
    if command and not command.last_event("end") and (not command.crash or _lacks_status(command.crash)):
        where = command.left_at or {"step": (command.last_step or 0) + 1, "time": command.last_seen}
        _correct(command, blame.from_exit_status(status, rank=command.rank, **where))
        return
    if not status or any(process.crash or process.stop for process in current_processes(run)):
        return
    vanished = [process for process in ours if not process.last_event("end")]
    if len(vanished) > 1:
        return  # the status is a launcher's, and says nothing about any one rank
    process = (vanished or ours)[0]
    where = process.left_at or {"step": (process.last_step or 0) + bool(vanished)}
    crash = blame.from_exit_status(status, rank=process.rank, **where)
    if vanished:
        report_crash(process.folder, crash)
    else:
        Writer(process.folder).event("crash", **attrs.asdict(crash))


def _lacks_status(crash: Crash) -> bool:
    """The watcher could only tell that it was killed."""
    return crash.cause == "signal" and crash.signal in (None, "SIGKILL")


def _correct(process: Process, known: Crash) -> None:
    if not (guess := process.crash):
        report_crash(process.folder, known)
    elif known.exit_code == 0:
        Writer(process.folder).event("recovered")
        Writer(process.folder).event("end", status="finished")
    elif known.signal != guess.signal or known.exit_code:
        how = {name: getattr(known, name) for name in ("cause", "message", "signal", "exit_code")}
        Writer(process.folder).event("crash", corrects=True, **attrs.asdict(guess) | how)


def _speaks_for_the_job(path: Path, ours: list[Process]) -> bool:
    """Each task of `srun`, and each node, has a launcher. Rank 0's speaks, once the others have ended."""
    deadline = time.monotonic() + _OTHER_RANKS
    while ours and ours[0].rank == 0 and time.monotonic() < deadline:
        if not any(process.alive or process.is_watched for process in current_processes(RunFolder(path))):
            break
        time.sleep(0.2)
    if not ours or ours[0].rank == 0:
        return bool(ours)
    # With a folder for each node, only this one may know why the job has failed.
    if not any(process.crash for process in ours):
        return False
    deadline = time.monotonic() + _OTHER_RANKS
    while (processes := current_processes(RunFolder(path)))[0].rank and time.monotonic() < deadline:
        time.sleep(0.2)  # rank 0 may be failing as early, and have no record yet
    culprits = crashes_of(processes)[:1] if processes[0].rank else []
    own = {process.rank for process in ours}
    return any(one.rank in own and not (one.lost_a_peer or one.stuck or one.cause == "terminated") for one in culprits)


def _why_no_step() -> str:
    if missing := discovery.missing("bridges"):
        return f"Steps are found by bridges, and these are not installed: {missing}."
    return (
        "The job ran no Lightning or Hugging Face Trainer and stepped no torch optimizer,\n"
        "  or its Python has no fkat installed, or ignores PYTHONPATH (-I, -E)."
    )
