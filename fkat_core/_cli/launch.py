"""`fkat run`: starts a command with fkat switched on, and ends as the command did."""

import argparse
import json
import os
import resource
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import attrs

from fkat_core import _blame, _config, _discovery, _opening, _ranks
from fkat_core._aftermath import report_crash
from fkat_core._cli.relay import run_and_relay
from fkat_core._config import Settings
from fkat_core._loading import import_selected
from fkat_core._messages import SettingsError, describe, say
from fkat_core._store import layout
from fkat_core._store.reader import Process, RunFolder
from fkat_core._store.writer import Writer
from fkat_core._summary import settled, summarize
from fkat_core._summary_text import summary_text

_NO_STEP = """no training step was seen. {why}
  To mark the steps yourself:
    with fkat_core.Run() as run:
        for batch in run.steps(loader): ..."""


def add_commands(commands: Any) -> None:
    parser = commands.add_parser(
        "run",
        help="run a script or command with fkat on",
        usage="fkat run SCRIPT.py | -m MODULE | COMMAND [its arguments]",
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="a Python script or any command, such as torchrun")
    parser.set_defaults(handler=lambda parsed: end_like(launch(_command(parsed.command, parsed.is_module))))


def _command(words: list[str], is_module: bool) -> list[str]:
    words = words[1:] if words[:1] == ["--"] else words
    if not words:
        raise SettingsError("name a script or a command, as in: fkat run train.py")
    if is_module:
        return [sys.executable, "-m", *words]
    if words[0].lower().endswith(".py"):
        if not Path(words[0]).is_file():
            raise SettingsError(f"there is no script {words[0]}")
        return [sys.executable, *words]
    # Our own environment's scripts, such as torchrun, are found even if it has not been activated.
    search = os.pathsep.join([os.environ.get("PATH", os.defpath), os.path.dirname(sys.executable)])
    if not (program := shutil.which(words[0], path=search)):
        raise SettingsError(f"there is no command {words[0]}")
    return [program, *words[1:]]


def launch(command: list[str]) -> int:
    """Returns the command's exit status, negative for a signal."""
    settings = _config.load()
    configured = [candidate for candidate in settings.selected if settings.given[candidate.name]]
    import_selected(attrs.evolve(settings, selected=configured))
    run_id, began = _ranks.fresh_run_id(), time.time()
    with tempfile.NamedTemporaryFile(prefix="fkat-launch-") as listing:
        status = run_and_relay(command, _environment(run_id, listing.name))
        folders = [Path(line["folder"]) for line, _ in layout.read_lines(Path(listing.name)) if line]
    try:
        if folders := [folder for folder in folders if folder.is_dir()]:
            _wait_for_stragglers(folders, settings)
        else:
            folders = [_record_in_its_place(settings, run_id, command, began, status)]
        _conclude(folders, status)
    except KeyboardInterrupt:
        pass
    except Exception as error:  # whatever goes wrong here, the job's exit status stands
        say(f"cannot summarize the run: {describe(error)}")
    return status


def end_like(status: int) -> int:
    if status < 0:
        sys.stdout.flush()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would overwrite the job's core file
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    return status if status >= 0 else 128 - status


def _environment(run_id: str, listing: str) -> dict[str, str]:
    waiting: dict[str, list[str]] = {}
    for entry in _discovery.entry_points(_discovery.ON_IMPORT):
        waiting.setdefault(entry.name, []).append(entry.value)
    boot = str(Path(__file__).parents[1] / "_boot")
    return os.environ | {
        _ranks.LAUNCH_ID: run_id,
        _opening.LAUNCH_LIST: listing,
        "_FKAT_ON_IMPORT": json.dumps(waiting),
        "PYTHONPATH": os.pathsep.join(filter(None, [boot, os.environ.get("PYTHONPATH")])),
    }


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


def _record_in_its_place(settings: Settings, run_id: str, command: list[str], began: float, status: int) -> Path:
    """The command ended before any bridge took it up."""
    place = _ranks.locate()
    description = _opening.describe_process(place, []) | {
        "command": _opening.without_secrets(command),
        "started": began,
    }
    writer = _opening.open_writer(settings, settings.core.run_id or run_id, description)
    writer.event("end", status="failed" if status else "finished")
    return writer.folder


def _conclude(folders: list[Path], status: int) -> None:
    for path in dict.fromkeys(folder.parents[2] for folder in folders):
        run = settled(RunFolder(path))
        ours = [process for process in run.ranks.values() if process.folder in folders]
        if status and ours and path == folders[-1].parents[2]:
            _explain(run, ours, status)
        if any(process.local_rank == 0 for process in ours):
            summary = summarize(path)
            sys.stderr.write("\n" + summary_text(summary))
            if not any(summary["batches"].values()) and not status:
                say(_NO_STEP.format(why=_why_no_step()))


def _explain(run: RunFolder, ours: list[Process], status: int) -> None:
    """We know the exit status, which the job's own record may lack."""
    if any(process.crash or process.stop for process in run.ranks.values()):
        return
    vanished = [process for process in ours if not process.last_event("end")]
    if len(vanished) > 1:
        return  # the status is a launcher's, and says nothing about any one rank
    process = (vanished or ours)[0]
    crash = _blame.from_exit_status(status, rank=process.rank, step=(process.last_step or 0) + bool(vanished))
    if vanished:
        report_crash(process.folder, crash)
    else:
        Writer(process.folder).event("crash", **attrs.asdict(crash))


def _why_no_step() -> str:
    bridges = {entry.name for entry in _discovery.entry_points(_discovery.BRIDGES)}
    if missing := sorted({"lightning", "transformers", "loop"} - bridges):
        return f"Steps are found by bridges, and these are not installed: {', '.join(f'fkat-{n}' for n in missing)}."
    return (
        "The job ran no Lightning or Hugging Face Trainer and stepped no torch optimizer,\n"
        "  or its Python has no fkat installed, or ignores PYTHONPATH (-I, -E)."
    )
