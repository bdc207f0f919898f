"""fkat: a flight recorder for PyTorch training.

The public API is the names below, and the modules `schedule`, `hookspecs` and `testing`.
"""

from fkat_core._aftermath import report_crash, report_recovery
from fkat_core._blame import from_exit_status as crash_from_exit_status
from fkat_core._bridge import Bridge
from fkat_core._cgroup import Cgroup
from fkat_core._config import find_run
from fkat_core._driver import Activity, Driver, StepFeed
from fkat_core._events import PHASES, Artifact, Crash, Finding, Metrics, Phase, Stage, Status, Step, Stop
from fkat_core._messages import SettingsError, StandAside, printable, redact
from fkat_core._options import Bytes, Seconds, option
from fkat_core._ranks import Place
from fkat_core._run import Run, bridge_failed, current_run, opted_in, script_id, script_run
from fkat_core._stacks import Frame, current_frames, format_stack, frames_of, parse_dump, parse_stack, user_frame
from fkat_core._store.reader import Process, RunFolder, RunFolderError
from fkat_core._store.steps import StepTable
from fkat_core._summary import summarize
from fkat_core._summary_text import summary_text
from fkat_core._timers import Timer
from fkat_core._units import format_bytes, format_seconds
from fkat_core._window import Window
from fkat_core._worker import Worker
from fkat_core.hookspecs import hookimpl, hookspec

__all__ = [
    "PHASES",
    "Activity",
    "Artifact",
    "Bridge",
    "Bytes",
    "Cgroup",
    "Crash",
    "Driver",
    "Finding",
    "Frame",
    "Metrics",
    "Phase",
    "Place",
    "Process",
    "Run",
    "RunFolder",
    "RunFolderError",
    "Seconds",
    "SettingsError",
    "Stage",
    "StandAside",
    "Status",
    "Step",
    "StepFeed",
    "StepTable",
    "Stop",
    "Timer",
    "Window",
    "Worker",
    "bridge_failed",
    "crash_from_exit_status",
    "current_frames",
    "current_run",
    "find_run",
    "format_bytes",
    "format_seconds",
    "format_stack",
    "frames_of",
    "hookimpl",
    "hookspec",
    "opted_in",
    "option",
    "parse_dump",
    "parse_stack",
    "printable",
    "redact",
    "report_crash",
    "report_recovery",
    "script_id",
    "script_run",
    "summarize",
    "summary_text",
    "user_frame",
]
