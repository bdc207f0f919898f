"""The `fkat` command."""

import argparse
import os
import sys
from collections.abc import Sequence

from fkat_core import _discovery
from fkat_core._cli import demo, launch, reading, settings, steering
from fkat_core._messages import SettingsError, describe, say, unknown
from fkat_core._store.reader import RunFolderError


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    parser = argparse.ArgumentParser(
        prog="fkat",
        description="A flight recorder for PyTorch training.",
        epilog="RUN is a run folder or its id, by default the latest.",
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for module in (launch, demo, reading, steering, settings):
        module.add_commands(commands)
    if not arguments or arguments[0] not in commands.choices:
        _add_readers(commands)
    if arguments and not arguments[0].startswith("-") and arguments[0] not in commands.choices:
        missing = arguments[0] in ("report", "watch", "compare")
        say(
            f"`fkat {arguments[0]}` comes with fkat-report."
            if missing
            else unknown("command", arguments[0], commands.choices)
        )
        return 2
    parsed = parser.parse_args(arguments or ["--help"])
    try:
        code = int(parsed.handler(parsed))
        sys.stdout.flush()
    except (SettingsError, RunFolderError) as problem:
        say(str(problem))
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit complains
        return 141
    return code


def _add_readers(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    for entry in _discovery.entry_points(_discovery.READERS):
        try:
            entry.load().add_commands(commands)
        except Exception as error:
            say(f"the commands of {entry.name} are missing: {describe(error)}")
