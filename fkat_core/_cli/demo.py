"""`fkat demo`: a small job with a real flaw, run under fkat."""

import importlib.util
import sys
from pathlib import Path
from typing import Any

from fkat_core._cli.launch import end_like, launch
from fkat_core._messages import SettingsError


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("demo", help="train a small transformer that has a flaw, and find it")
    parser.set_defaults(handler=lambda _: _demo())


def _demo() -> int:
    if not importlib.util.find_spec("torch"):
        raise SettingsError("the demo trains a model, so it needs torch.")
    return end_like(launch([sys.executable, str(Path(__file__).parents[1] / "_demo_job.py")]))
