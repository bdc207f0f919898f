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

_PATIENCE_FOR_RANKS = 5.0  # seconds that the ranks of other launchers get to end in
_PATIENCE_FOR_CLOSING = 3.0  # seconds in which a process that lives on has to begin closing
_NO_STEP = """no training step was seen. {why}
  To mark the steps yourself:
    with fkat_core.Run() as run:
        for batch in run.steps(loader): ..."""


class Launch(NamedTuple):
    """A command that `fkat run` has run, and its exit status, which is negative for a signal."""

    settings: Settings
    run_id: str
    command: list[str]
    began: float
    status: int
    told: list[dict[str, Any]]
    """What the job's processes have told the launcher: their folders, and their uncaught exceptions."""


def conclude(launch: Launch) -> None:
    if not _wait_for_records(launch):
        advice = "`fkat summary` has the summary once it has caught up."
        say(f"the run folder is slow to answer. {advice}")
        return

    has_succeeded = launch.status == 0
    if has_succeeded:
        for folder in _told_folders(launch, "subprocess"):
            _dismiss_workers(settled(RunFolder(_run_folder_of(folder))), [folder])

    folders = _told_folders(launch, "folder")
    made_here = _record_the_unrecorded(launch, folders)
    folders += made_here
    for path in dict.fromkeys(map(_run_folder_of, folders)):
        run = settled(RunFolder(path))
        if has_succeeded:
            _dismiss_workers(run, folders)
        ours = [process for process in current_processes(run) if process.folder in folders]
        if ours and path == _run_folder_of(folders[-1]):
            _record_exit_status(run, ours, launch.status)
        for process in ours:
            if process.folder in made_here:
                announce_crash(process.folder)
        if _speaks_for_the_job(path, ours):
            _print_summary(path, has_succeeded)


def _print_summary(run_folder: Path, has_succeeded: bool) -> None:
    summary = summarize(run_folder)
    write_to_stderr("\n" + summary_text(summary))
    has_worked = any(summary["batches"].values()) or summary["subprocesses"]
    if has_succeeded and not has_worked:
        say(_NO_STEP.format(why=_why_no_step()))


def _run_folder_of(process_folder: Path) -> Path:
    return process_folder.parents[2]


def _told_folders(launch: Launch, role: str) -> list[Path]:
    folders = [Path(line[role]) for line in launch.told if role in line]
    return [folder for folder in folders if folder.is_dir()]


def _wait_for_records(launch: Launch) -> bool:
    """Wait until the job's records are complete and in the run folder. False if a copy is late."""
    folders = [Path(line["staged"]) for line in launch.told if "staged" in line]
    options = launch.settings.core
    _wait_for_stragglers(folders, options.report_deadline + options.exit_deadline)
    return all(staging.catch_up(folder, options.exit_deadline) for folder in folders)


def _wait_for_stragglers(folders: list[Path], patience: float) -> None:
    begun = time.monotonic()
    for folder in folders:
        while time.monotonic() - begun < patience:
            if not _is_finishing(Process(folder), waited=time.monotonic() - begun):
                break
            time.sleep(0.05)


def _is_finishing(process: Process, waited: float) -> bool:
    """Whether a rank is still making reports, or its watcher is still delivering."""
    if not process.is_running:
        return process.is_watched
    return process.last_event("closing") is not None or waited < _PATIENCE_FOR_CLOSING


def _record_the_unrecorded(launch: Launch, folders: list[Path]) -> list[Path]:
    """Make records for the ranks that raised before any bridge took them up, and return their folders.

    If there is no record at all, one is made for the command.
    """
    errors = [line for line in launch.told if "stack" in line] if launch.status > 0 else []
    recorded_ranks = {int(folder.parent.name) for folder in folders}
    early_errors = _first_errors(errors, except_for=recorded_ranks)
    given_id = launch.settings.core.run_id
    run_id = _run_folder_of(folders[-1]).name if folders else (given_id or launch.run_id)
    if early_errors or folders:
        return [_record(launch, run_id, place, error) for place, error in early_errors.items()]

    place = ranks.locate()
    if given_id and place.world_size == 1:
        # Tasks of `srun` that were given one run's id would have become its ranks.
        place = ranks.slurm_task()
    return [_record(launch, run_id, place, errors[-1] if errors else None)]


def _first_errors(errors: list[dict[str, Any]], except_for: set[int]) -> dict[Place, dict[str, Any]]:
    """The first error of each process that knew its rank."""
    by_place = {}
    for error in reversed(errors):
        if error["rank"].isdecimal() and error["world_size"].isdecimal():
            place = Place(int(error["rank"]), 0, int(error["world_size"]))
            if place.rank not in except_for:
                by_place[place] = error
    return by_place


def _record(launch: Launch, run_id: str, place: Place, error: dict[str, Any] | None) -> Path:
    description = identity.describe_process(place, []) | {
        "command": redact_command(launch.command),
        "started": launch.began,
    }
    writer = identity.open_writer(launch.settings, launch.settings.core.dir / run_id, description)
    if launch.status:
        # So that the plugins hear of the failure, and no sink is taken to have had it.
        names = [plugin.name for plugin in launch.settings.selected]
        writer.event("plugins", active=names, sinks=[])
    if error:
        where = {"rank": place.rank, "step": 0, "time": error["time"]}
        crash = blame.from_traceback(error["message"], error["stack"], **where)
        writer.event("crash", **attrs.asdict(crash))
    writer.event("end", status="failed" if launch.status else "finished")
    writer.close(launch.settings.core.exit_deadline)
    return writer.folder


def _dismiss_workers(run: RunFolder, folders: list[Path]) -> None:
    """After a successful command, close the records that its worker processes have left open.

    Their owner has ended them, as a pool does, so their end is no crash.
    """
    for process in run.processes:
        if process.folder not in folders or process.is_running or process.last_event("end"):
            continue
        is_unwatched_worker = process.info.get("is_worker") and not process.last_event("watcher")
        if process.in_pool or is_unwatched_worker:
            Writer(process.folder).event("end", status="failed" if process.crash else "finished")


def _record_exit_status(run: RunFolder, ours: list[Process], status: int) -> None:
    """Add what the command's exit status tells to the job's record, if that lacks it or has it wrong."""
    children = [process for process in ours if process.info.get("parent") == os.getpid()]
    if children and (_ended_unexplained(children[-1]) or _has_caught_its_exit(children[-1], status)):
        command = children[-1]
        where = command.left_at or {"step": (command.last_step or 0) + 1, "time": command.last_seen}
        _correct(command, blame.from_exit_status(status, rank=command.rank, **where))
        return

    is_explained = any(process.crash or process.stop for process in current_processes(run))
    if status and not is_explained:
        _record_failure(ours, status)


def _record_failure(ours: list[Process], status: int) -> None:
    """Record a crash for a command that has failed, though no process's record says so."""
    vanished = [process for process in ours if not process.last_event("end")]
    if len(vanished) > 1:
        return  # the status is a launcher's, and says nothing about any one rank
    process = vanished[0] if vanished else ours[0]
    step = process.last_step or 0
    if vanished:
        step += 1  # the one that it did not complete
    where = process.left_at or {"step": step}
    crash = blame.from_exit_status(status, rank=process.rank, **where)
    if vanished:
        report_crash(process.folder, crash)
    else:
        Writer(process.folder).event("crash", **attrs.asdict(crash))


def _ended_unexplained(process: Process) -> bool:
    """Whether its record is open, and its watcher could at most tell that it was killed."""
    if process.last_event("end"):
        return False
    crash = process.crash
    return not crash or (crash.cause == "signal" and crash.signal in (None, "SIGKILL"))


def _has_caught_its_exit(process: Process, status: int) -> bool:
    """Whether the record has a failing `sys.exit`, and yet the command has succeeded.

    We see a call of `sys.exit`, but not the bare `raise SystemExit(0)` that may follow once the job has caught it.
    """
    crash = process.crash
    return status == 0 and crash is not None and crash.cause == "exit" and bool(crash.exit_code)


def _correct(process: Process, known: Crash) -> None:
    """Put what the exit status tells in the place of the watcher's guess."""
    guess = process.crash
    if not guess:
        report_crash(process.folder, known)
    elif known.exit_code == 0:
        Writer(process.folder).event("recovered")
        Writer(process.folder).event("end", status="finished")
    elif known.signal != guess.signal or known.exit_code:
        how = {name: getattr(known, name) for name in ("cause", "message", "signal", "exit_code")}
        Writer(process.folder).event("crash", corrects=True, **attrs.asdict(guess) | how)


def _speaks_for_the_job(run_folder: Path, ours: list[Process]) -> bool:
    """Whether this launcher is to print the summary. Each task of `srun`, and each node, has a launcher.

    Rank 0's prints it, after a short wait for the other ranks to end. Another does if it alone knows why the job
    failed.
    """
    if not ours:
        return False
    if ours[0].rank == 0:
        _wait_for_other_ranks(run_folder)
        return True
    # With a folder for each node, only this one may know why the job has failed.
    return any(process.crash for process in ours) and _alone_knows_the_cause(run_folder, ours)


def _wait_for_other_ranks(run_folder: Path) -> None:
    deadline = time.monotonic() + _PATIENCE_FOR_RANKS
    while time.monotonic() < deadline:
        processes = current_processes(RunFolder(run_folder))
        if not any(process.alive or process.is_watched for process in processes):
            return
        time.sleep(0.2)


def _alone_knows_the_cause(run_folder: Path, ours: list[Process]) -> bool:
    """Whether the folder lacks rank 0, and one of our ranks has failed by its own fault."""
    deadline = time.monotonic() + _PATIENCE_FOR_RANKS
    while True:
        processes = current_processes(RunFolder(run_folder))
        if processes[0].rank == 0:
            return False
        if time.monotonic() >= deadline:
            break
        time.sleep(0.2)  # rank 0 may be failing as early, and have no record yet

    crashes = crashes_of(processes)
    if not crashes:
        return False
    culprit = crashes[0]
    is_a_victim = culprit.lost_a_peer or culprit.stuck or culprit.cause == "terminated"
    return not is_a_victim and any(process.rank == culprit.rank for process in ours)


def _why_no_step() -> str:
    missing = discovery.missing("bridges")
    if missing:
        return f"Steps are found by bridges, and these are not installed: {missing}."
    return (
        "The job ran no Lightning or Hugging Face Trainer and stepped no torch optimizer,\n"
        "  or its Python has no fkat installed, or ignores PYTHONPATH (-I, -E)."
    )
