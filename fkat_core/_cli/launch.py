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

from fkat_core._cli.after_run import Launch, conclude
from fkat_core._cli.relay import interruptible, run_and_relay
from fkat_core._cluster import ranks
from fkat_core._plugins import discovery
from fkat_core._plugins.loading import import_plugins
from fkat_core._plugins.settings import Settings, load_settings
from fkat_core._runtime import identity, launch_command, lineage
from fkat_core._store import layout
from fkat_core._system.launch_folder import LAUNCH_FOLDER
from fkat_core._system.processes import LAUNCH_ID
from fkat_core._text.messages import SettingsError, describe, say


def add_commands(commands: Any) -> None:
    parser = commands.add_parser(
        "run",
        help="run a script or command with fkat on",
        usage="fkat run SCRIPT.py | -m MODULE | COMMAND [its arguments]",
    )
    parser.add_argument(
        "-m",
        dest="is_module",
        action="store_true",
        help="run a module, as python -m does",
    )
    parser.add_argument(
        "command",
        nargs=argparse.REMAINDER,
        help="a Python script or any command, such as torchrun",
    )
    parser.set_defaults(handler=_run)


def _run(parsed: argparse.Namespace) -> int:
    status = launch(_command(parsed.command, parsed.is_module))
    return end_like(status)


def _command(words: list[str], is_module: bool) -> list[str]:
    if words[:1] == ["--"]:
        words = words[1:]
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
    program = shutil.which(words[0], path=search)
    if not program:
        raise SettingsError(f"there is no command {words[0]}")
    return [program, *words[1:]]


def launch(command: list[str]) -> int:
    """Run the command with fkat on, then print the summary. Returns its exit status, negative for a signal."""
    # This is a job of its own, even if another has started us.
    os.environ.pop(lineage.OWNER, None)
    os.environ[LAUNCH_FOLDER] = os.getcwd()
    settings = load_settings()
    configured = [candidate for candidate in settings.selected if settings.given[candidate.name]]
    import_plugins(configured, settings.given)

    run_id = ranks.fresh_run_id()
    began = time.time()
    with (
        tempfile.NamedTemporaryFile(prefix="fkat-launch-") as listing,
        tempfile.NamedTemporaryFile(prefix="fkat-lock-") as lock,
    ):
        files = {identity.LAUNCH_LIST: listing.name, lineage.LAUNCH_LOCK: lock.name}
        environment = _environment(run_id, settings) | files | launch_command.as_variables(command)
        status = run_and_relay(command, environment)
        told = [line for line, _ in layout.read_lines(Path(listing.name)) if line]
    try:
        with interruptible():
            conclude(Launch(settings, run_id, command, began, status, told))
    except KeyboardInterrupt:
        pass
    except Exception as error:  # whatever goes wrong here, the job's exit status stands
        say(f"cannot summarize the run: {describe(error)}")
    return status


def end_like(status: int) -> int:
    """Die of the signal that ended the command, if one did. Otherwise return the code to exit with."""
    if status < 0:
        number = -status
        print(end="", flush=True)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would overwrite the job's core file
        if number != signal.SIGKILL:
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
        signal.raise_signal(number)
    return shell_status(status)


def shell_status(status: int) -> int:
    """An exit status as a shell gives it, which for a signal is 128 plus its number."""
    return status if status >= 0 else 128 - status


def calls_on_import(settings: Settings) -> dict[str, list[str]]:
    """By the name of a module, the functions of bridges and plugins that want to be called once it is imported."""
    plugins = [known for known in settings.known.values() if known.group == discovery.PLUGINS]
    wanted = [*settings.selected, *discovery.candidates(discovery.BRIDGES)]
    left_out = {_package(plugin.origin) for plugin in plugins}
    left_out -= {_package(candidate.origin) for candidate in wanted}
    waiting: dict[str, list[str]] = {}
    for entry in discovery.entry_points(discovery.ON_IMPORT):
        if _package(entry.value) not in left_out:
            waiting.setdefault(entry.name, []).append(entry.value)
    return waiting


def _environment(run_id: str, settings: Settings) -> dict[str, str]:
    waiting = calls_on_import(settings)
    for module in lineage.OWNERS_MODULES:
        waiting.setdefault(module, []).insert(0, f"{lineage.__name__}:claim_job")
    boot = str(Path(__file__).with_name("_boot"))
    return os.environ | {
        LAUNCH_ID: run_id,
        "_FKAT_ON_IMPORT": json.dumps(waiting),
        "PYTHONPATH": os.pathsep.join(filter(None, [boot, os.environ.get("PYTHONPATH")])),
    }


def _package(target: object) -> str:
    return str(target).replace(":", ".").partition(".")[0]
