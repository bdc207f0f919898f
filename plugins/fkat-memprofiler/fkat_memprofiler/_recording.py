"""What is collected for one report."""

import contextlib
import functools
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import attrs

from fkat_core import Run
from fkat_core.toolkit import device_of
from fkat_memprofiler import _reports, _snapshots
from fkat_memprofiler._options import Options


@attrs.define
class Span:
    """One call of one function. It becomes part of the report when it is kept."""

    key: str
    take_snapshot: Callable[[], dict[str, int]]
    snapshots: dict[str, dict[str, int]] = attrs.field(factory=dict)
    fsdp: dict[str, Any] | None = None
    history: bytes | None = None

    def snapshot(self, moment: str) -> None:
        snapshot = self.take_snapshot()
        if snapshot:
            start = self.snapshots.get("start", {})
            self.snapshots[moment] = _snapshots.with_differences(snapshot, start)


class Recording:
    """Collects the snapshots of one window, or of the time between steps, and writes them out."""

    def __init__(self, run: Run, options: Options, warn: Callable[[str], object]) -> None:
        self.report: dict[str, Any] = {
            "rank": run.rank,
            "snapshots": {},
            "modules": {},
            "fsdp": {},
            "notes": [],
        }
        self.histories: dict[str, bytes] = {}
        self.runs_compiled_code = False
        self._run = run
        self._options = options
        self._warn = warn
        self._calls: Counter[str] = Counter()
        self._calls_in_step: Counter[tuple[str, int]] = Counter()
        self._is_tracking_fsdp = False

    def next_key(self, function: str, step: int, per_step: bool = True) -> str | None:
        """Count a call and return its key, `RANK.FUNCTION.STEP`, or None past `max_calls`.

        Further calls in that step get `#2` and so on.
        """
        self._calls[function] += 1
        self._calls_in_step[function, step] += 1
        number = self._calls_in_step[function, step]
        counted = number if per_step else self._calls[function]
        if counted > self._options.max_calls:
            return None
        key = f"{self._run.rank}.{function}.{step}"
        return f"{key}#{number}" if number > 1 else key

    @contextlib.contextmanager
    def span(self, function: str, key: str) -> Iterator[Span]:
        options = self._options
        host = options.collects("host", function)
        cuda = options.collects("cuda", function)
        device = device_of(self._run.bridge.model) if cuda and _snapshots.uses_cuda() else None
        span = Span(key, lambda: _snapshots.take(host, cuda, device))
        with contextlib.ExitStack() as trackers:
            if options.collects("allocator_history", function) and _snapshots.uses_cuda():
                keep_history = functools.partial(setattr, span, "history")
                trackers.enter_context(_snapshots.allocator_history(keep_history))
            if options.collects("fsdp", function) and not self._is_tracking_fsdp:
                self._track_fsdp(span, trackers)
            span.snapshot("start")
            yield span
            span.snapshot("end")

    def keep(self, span: Span) -> None:
        for moment, values in span.snapshots.items():
            self.report["snapshots"][f"{span.key}.{moment}"] = values
        if span.fsdp:
            self.report["fsdp"][span.key] = span.fsdp
        if span.history:
            _, _, without_rank = span.key.partition(".")
            name = re.sub(r"[^\w.-]+", "-", without_rank)[-120:]
            self.histories[f"{name}.allocator.pickle"] = span.history

    def note(self, text: str) -> None:
        if text not in self.report["notes"]:
            self.report["notes"].append(text)

    def write(self, folder: Path) -> None:
        (folder / _reports.REPORT).write_text(json.dumps(self.report))
        for name, history in self.histories.items():
            (folder / name).write_bytes(history)

    def _track_fsdp(self, span: Span, trackers: contextlib.ExitStack) -> None:
        from fkat_memprofiler import _fsdp

        bridge = self._run.bridge
        try:
            root = _fsdp.find_root(bridge.model, self._options.fsdp_root)
            if self.runs_compiled_code:
                raise LookupError("the job has compiled code, and FKAT_MEMPROFILER_COMPILED is not eager")
        except LookupError as reason:
            self._warn(f"FSDP2 is not tracked, as {reason}.")
            return
        self._is_tracking_fsdp = True
        trackers.callback(setattr, self, "_is_tracking_fsdp", False)
        depth = self._options.fsdp_depth
        keep_report = functools.partial(setattr, span, "fsdp")
        trackers.enter_context(_fsdp.track(root, bridge.optimizers, depth, keep_report))
