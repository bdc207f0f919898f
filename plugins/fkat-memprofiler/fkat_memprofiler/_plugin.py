"""Records the batches of a window, and the functions that the script has marked."""

import contextlib
import contextvars
import functools
import json
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs

from fkat_core import Run, RunFolder, Section, Window, current_run, hookimpl
from fkat_core.toolkit import reraise_if_from_handler
from fkat_memprofiler import _marks, _options, _reports, _snapshots, _summary
from fkat_memprofiler._recording import Recording, Span

_COMPILED = "Compiled code is measured as a whole. FKAT_MEMPROFILER_COMPILED=eager shows the modules in it."
_COMPILING = (
    "Modules are not measured in a batch in which code is compiled or exported, or would be compiled for our hooks."
)


class MemProfiler:
    """Snapshots of host and CUDA memory around a step, and the bytes that each module saves for backward."""

    exclusive: tuple[str, ...] = ()
    default_schedule = "cycle wait=1 active=1 repeat=1"
    Options = _options.Options

    def __init__(self, options: _options.Options) -> None:
        self._options = options
        self._tracks_fsdp = options.fsdp or bool(options.fsdp_functions)
        self.exclusive = ("dispatch mode",) if self._tracks_fsdp or options.compiled == "eager" else ()
        self._in_window: Recording | None = None
        self._is_asked_for = False
        self._batch = contextlib.ExitStack()
        self._batch_has_ended = self._may_have_ended_late = False

    @hookimpl
    def on_start(self, run: Run) -> None:
        self._run = run
        self._own_context = contextvars.copy_context()
        self._between_steps = Recording(run, self._options, self._warn)
        if not run.reopened:
            _marks.listeners.append(self._marked)
        if self._tracks_fsdp:
            run.watch_batches(lambda *_: None if self._in_window else self._remove_fsdp_trackers())

    @hookimpl
    def on_schedule_fire(self, window: Window) -> contextlib.AbstractContextManager[None] | None:
        return self._record(window) if "torch" in sys.modules else None

    @hookimpl
    def on_finish(self, run: Run) -> None:
        if self._marked in _marks.listeners:
            _marks.listeners.remove(self._marked)
        self._remove_fsdp_trackers()
        if self._between_steps.report["snapshots"] or self._between_steps.histories:
            with tempfile.TemporaryDirectory(dir=run.process_folder, prefix=".") as scratch:
                _write(self._between_steps, Path(scratch))
                _reports.convert(Path(scratch), **self._report_options())
                for path in sorted(Path(scratch).iterdir()):
                    name = f"rank{run.rank}.{run.process_folder.name}.{path.name}"
                    run.log_artifact(f"memprofiler/between-steps/{name}", path)

    @hookimpl
    def summary_sections(self, folder: RunFolder, summary: Mapping[str, Any]) -> list[Section]:
        return _summary.sections(folder.path, summary)

    @contextlib.contextmanager
    def _record(self, window: Window) -> Iterator[None]:
        from fkat_torch.dynamo import has_compiled_code, running_eagerly
        from fkat_torch.versions import shows_saved_tensors

        if self._options.saved_tensors and not shows_saved_tensors():
            self._options = attrs.evolve(self._options, saved_tensors=False, saved_tensor_hooks=())
            self._run.budget.leave_out("the bytes saved for backward, which torch shows only from 2.10 on.")
        self._is_asked_for = window.is_asked_for
        options, recording = self._options, Recording(self._run, self._options, self._warn)
        with contextlib.ExitStack() as undo:
            if options.compiled == "eager":
                undo.enter_context(running_eagerly())
            elif has_compiled_code():
                recording.runs_compiled_code = True
                recording.note(_COMPILED)
            self._batch.enter_context(self._record_batch(recording, is_certain=True))
            undo.push(self._batch)
            undo.callback(setattr, self, "_in_window", None)
            undo.callback(self._run.watch_batches(functools.partial(self._next_batch, recording)))
            self._in_window = recording
            yield
        if window.batches and not window.steps and not self._run.crash:
            recording.note(f"The window closed in the middle of step {window.last_step}, after batch {window.batches}.")
        wants_cuda = options.cuda_functions or options.allocator_history or options.allocator_history_functions
        if wants_cuda and not _snapshots.uses_cuda():
            self._warn("the job does not use CUDA, so the CUDA options are dropped.")
        _write(recording, window.folder)
        window.report_with(_reports.convert, **self._report_options())

    def _next_batch(self, recording: Recording, batch: Any, loss: Any) -> None:
        self._batch_has_ended, self._may_have_ended_late = True, batch is None
        self._batch.close()
        self._batch.enter_context(self._record_batch(recording, is_certain=False))

    @contextlib.contextmanager
    def _record_batch(self, recording: Recording, is_certain: bool) -> Iterator[None]:
        """Only a window's first batch is announced. Each further one is taken to begin when the last ends."""
        from fkat_memprofiler import _compiled
        from fkat_memprofiler._modules import ModuleWatch

        run, stage = self._run, self._run.stage or "train"
        function = "training_step" if stage == "train" else f"{stage}_step"
        self._batch_has_ended, watch = False, None
        modules: dict[str, Any] = {}
        with recording.span(function, "") as span:
            if self._options.module_hooks and not (recording.runs_compiled_code and _compiled.notices_hooks()):
                after_forward = functools.partial(span.snapshot, "after_forward")
                watch = ModuleWatch(run.bridge.model, self._options, after_forward, self._is_asked_for)
            try:
                if watch:
                    watch.start()
                yield
                if watch and self._batch_has_ended and self._may_have_ended_late:
                    watch.drop_forward_of_next_batch()
            finally:
                modules, saved_bytes = watch.stop() if watch else ({}, 0)
        if not (self._batch_has_ended or is_certain or modules):
            return
        if self._options.module_hooks and (watch is None or watch.met_compiler):
            recording.note(_COMPILING)
        if watch and not watch.has_measured_all:
            run.budget.leave_out("some of the model's modules, or their names, as there are too many.")
        if watch and watch.problem:
            self._warn(f"{watch.problem}. The rest of the batch is not measured.")
        step = run.crash.step if run.crash else run.activity().step
        if key := recording.next_key(function, step):
            span.key = key
            recording.keep(span)
            if modules:
                recording.report["modules"][key] = modules
            if saved_bytes and stage == "train":
                run.log_metrics({"memprofiler/saved_bytes": saved_bytes})

    @contextlib.contextmanager
    def _marked(self, function: str) -> Iterator[None]:
        """This runs inside the script's own code, where the core's guard does not reach."""
        run, now = self._run, self._run.activity()
        # No schedule can select what happens outside the steps, so the first calls there are always recorded.
        recording = self._in_window or (None if run.driver.in_batch else self._between_steps)
        is_ours = threading.get_ident() == now.thread and not run.closing and current_run() is run
        key = is_ours and recording and recording.next_key(function, now.step, per_step=recording is self._in_window)
        if not (key and recording):
            yield
            return
        span: Span | None = None
        undo = contextlib.ExitStack()
        with self._errors_as_warnings(function):
            span = undo.enter_context(recording.span(function, key))
        try:
            yield
        finally:
            with self._errors_as_warnings(function):
                undo.close()
                if span:
                    recording.keep(span)

    @contextlib.contextmanager
    def _errors_as_warnings(self, function: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            reraise_if_from_handler(error)
            self._warn(f"a snapshot of {function} failed with {type(error).__name__}: {error}")

    def _warn(self, message: str) -> None:
        self._own_context.copy().run(self._run.warn, message)  # under our name, from the script's code too

    def _remove_fsdp_trackers(self) -> None:
        if fsdp := sys.modules.get("fkat_memprofiler._fsdp"):
            fsdp.remove_lingering()

    def _report_options(self) -> dict[str, Any]:
        return {name: getattr(self._options, name) for name in ("formats", "units", "fsdp_table")}


def _write(recording: Recording, folder: Path) -> None:
    (folder / _reports.REPORT).write_text(json.dumps(recording.report))
    for name, history in recording.histories.items():
        (folder / name).write_bytes(history)
