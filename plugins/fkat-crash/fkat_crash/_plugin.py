"""Starts the watcher, and turns a crash into tags and an artifact."""

import contextlib
import json
import math
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import attrs

from fkat_core import Cgroup, Crash, Explanation, Finding, Process, Run, RunFolder, Seconds, Section, hookimpl, option
from fkat_core.toolkit import initialized_cuda
from fkat_crash import _gpu_memory
from fkat_crash._collectives import blame
from fkat_crash._collectives.evidence import STUCK_FILE
from fkat_crash._collectives.roll_call import RollCalls
from fkat_crash._inspection.inspector import Inspector, with_stalled_batches
from fkat_crash._kinds import EXPLANATIONS
from fkat_crash._movement import pause
from fkat_crash._movement.lookout import Lookout
from fkat_crash._watcher import SHORTEST_TIMEOUT
from fkat_torch import versions

_STEPS_KEPT = 20
_SAMPLES_IN_A_TAG = 64


class CrashWatch:
    """A small process watches each rank, and says how it died or where it is stuck, even after SIGKILL."""

    @attrs.frozen
    class Options:
        """The plugin's settings."""

        hang_timeout: Literal["auto", "off"] | Seconds = option(
            "auto", "How long without progress is a hang: a duration, off, or auto to adapt to the job"
        )
        abort_on_hang: bool = option(False, "Kill a rank that hangs, once the hang is reported")
        allocation_lines: bool = option(
            False,
            "Record which line allocates each CUDA tensor, for a crash's report",
        )
        keep_batch: bool = option(
            False,
            "Save the tensors of the batch on which the job raised, in the run folder",
        )
        error_tag: str = option("error", "The tag that gets the error's message")
        info_tag: str = option("crash_info", "The tag that gets the details, as JSON")
        root: Path = option(
            Path("/"),
            "Where proc and sys are mounted, for the count of out-of-memory kills",
        )

        def __attrs_post_init__(self) -> None:
            if self.abort_on_hang and self.hang_timeout in ("off", 0):
                raise ValueError("abort_on_hang needs a hang_timeout")

    def __init__(self, options: Options) -> None:
        self._options = options
        self._holders: Finding | None = None
        self._recording: contextlib.ExitStack | None = None
        self._roll_calls: RollCalls | None = None
        self._lookout: Lookout | None = None
        self._inspector: Inspector | None = None

    @hookimpl(tryfirst=True)
    def on_start(self, run: Run) -> None:
        options = self._options
        if sys.platform != "linux":
            run.warn("away from Linux, exit codes, out-of-memory kills and the stack under a held GIL are unknown.")
        self._start_watcher(run)
        if hasattr(sys.modules.get("torch"), "compile"):
            _check_record_of_collectives(run)
        fixed_timeout = math.inf
        if isinstance(options.hang_timeout, float) and options.hang_timeout:
            fixed_timeout = options.hang_timeout
        shortest_timeout = min(fixed_timeout, SHORTEST_TIMEOUT)
        self._lookout = Lookout(run, shortest_timeout)
        self._inspector = Inspector(run, shortest_timeout, options.keep_batch)
        if run.world_size > 1:
            self._roll_calls = RollCalls(run, fixed_timeout)
        # An earlier attempt may have set the tags.
        if run.rank == 0 and len(list(run.folder.glob("ranks/0/[!.]*"))) > 1:
            self._clear_tags(run)

    @hookimpl
    def on_shared(self, key: str, value: Any) -> None:
        if self._roll_calls:
            self._roll_calls.hear(key, value)
        if self._lookout:
            self._lookout.hear(key, value)

    @hookimpl
    def summary_sections(self, folder: RunFolder, summary: Mapping[str, Any]) -> list[Section]:
        is_healthy = summary["status"] == "running" and not summary["crash"]
        return pause.sections(folder.ranks.values()) if is_healthy else []

    @hookimpl
    def explain_crash(
        self,
        processes: Sequence[Process],
        crashes: Sequence[Crash],
    ) -> list[Crash] | None:
        explained = blame.explain(processes, crashes) if processes[0].world_size > 1 else None
        return with_stalled_batches(processes, explained or crashes)

    @hookimpl
    def inspect_error(self, error: BaseException, crash: Crash) -> Crash | None:
        return self._inspector.inspect(error, crash) if self._inspector else None

    @hookimpl
    def on_stage_start(self) -> None:
        if self._inspector:
            self._inspector.follow_loaders()
        if self._options.allocation_lines and not self._recording:
            cuda = initialized_cuda()
            if cuda:
                self._recording = contextlib.ExitStack()
                self._recording.enter_context(_gpu_memory.allocation_lines(cuda))

    @hookimpl(tryfirst=True)  # a launcher is about to end this rank
    def on_crash(self, run: Run, crash: Crash) -> None:
        if self._roll_calls:
            self._roll_calls.keep_final_snapshot(crash)
        stem = f"crashes/rank{run.rank}-step{crash.step}-{time.time_ns() // 1_000_000}"
        report = attrs.asdict(crash) | {"last_steps": _last_steps(Process(run.process_folder))}
        run.log_artifact(f"{stem}.json", json.dumps(report, indent=1).encode())
        # Every rank names the culprit and not itself, so that the last one to write does no harm.
        culprit = run.culprit()
        if culprit:
            self._set_tags(run, culprit)
        cuda = initialized_cuda() if crash.cause == "oom" else None
        if cuda:
            state, self._holders = _gpu_memory.report(run, crash, cuda)
            run.log_artifact(f"{stem}.cuda.json", json.dumps(state, default=str).encode())

    @hookimpl
    def on_recover(self, run: Run) -> None:
        self._holders = None
        self._clear_tags(run)
        if self._roll_calls:
            self._roll_calls.recover()

    @hookimpl
    def explain_kinds(self) -> list[Explanation]:
        return EXPLANATIONS

    @hookimpl
    def on_finish(self, run: Run) -> None:
        if self._lookout:
            self._lookout.close()
        if self._inspector:
            self._inspector.close()
        if self._roll_calls:
            self._roll_calls.keep_final_snapshot(run.crash)
        if self._holders:  # only now, as a search for the largest batch runs out of memory on purpose
            run.add_finding(self._holders)
        if self._recording:
            self._recording.close()

    def _start_watcher(self, run: Run) -> None:
        oom_counter = Cgroup(self._options.root).oom_kill_counter()
        options = {
            "timeout": self._options.hang_timeout,
            "abort": self._options.abort_on_hang,
            "oom": str(oom_counter) if oom_counter else None,
            "stuck": str(run.process_folder / STUCK_FILE),
        }
        script = Path(__file__).with_name("_watcher.py")
        # With neither site-packages nor our own imports, it starts in a moment and stays small.
        run.start_watcher([sys.executable, "-I", "-S", str(script), json.dumps(options)])

    def _set_tags(self, run: Run, culprit: Crash) -> None:
        message = culprit.message[:2000]
        details = attrs.asdict(culprit) | {
            "stack": culprit.stack[-5000:],
            "message": message,
            "samples": culprit.samples[:_SAMPLES_IN_A_TAG],
        }
        run.set_tags({self._options.error_tag: message, self._options.info_tag: json.dumps(details)})

    def _clear_tags(self, run: Run) -> None:
        run.set_tags(dict.fromkeys([self._options.error_tag, self._options.info_tag], ""))


def _check_record_of_collectives(run: Run) -> None:
    """Turn on torch's record of collectives, and warn if it is off. `fkat run` did so as torch was imported."""
    versions.record_collectives()
    if run.world_size > 1 and run.rank == 0:
        reason = versions.why_collectives_are_unrecorded()
        if reason:
            run.warn(f"{reason}, so a hang is judged by the ranks' stacks alone.")


def _last_steps(process: Process) -> list[dict[str, Any]]:
    steps: list[dict[str, Any]] = []
    for table in process.steps():
        last_rows = range(len(table))[-_STEPS_KEPT:]
        steps += [attrs.asdict(table[row]) for row in last_rows]
        del steps[:-_STEPS_KEPT]
    return steps
