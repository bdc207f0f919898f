"""Records the batches of a window, and the functions that the script has marked."""

import contextlib
import contextvars
import functools
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs

from fkat_core import Run, RunFolder, Section, Window, current_run, hookimpl
from fkat_core.toolkit import reraise_if_from_handler
from fkat_memprofiler import _marks, _options, _reports, _snapshots, _summary
from fkat_memprofiler._recording import Recording, Span

if TYPE_CHECKING:
    from fkat_memprofiler._modules import ModuleWatch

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
        if self._tracks_fsdp or options.compiled == "eager":
            self.exclusive = ("dispatch mode",)
        self._in_window: Recording | None = None
        self._is_asked_for = False
        self._batch = contextlib.ExitStack()
        self._batch_has_ended = False
        self._may_have_ended_late = False

    @hookimpl
    def on_start(self, run: Run) -> None:
        self._run = run
        self._own_context = contextvars.copy_context()
        self._between_steps = Recording(run, self._options, self._warn)
        _marks.listeners.append(self._marked)
        if self._tracks_fsdp:
            run.watch_batches(self._remove_trackers_between_windows)

    @hookimpl
    def on_schedule_fire(self, window: Window) -> contextlib.AbstractContextManager[None] | None:
        return self._record(window) if "torch" in sys.modules else None

    @hookimpl
    def on_finish(self, run: Run) -> None:
        if self._marked in _marks.listeners:
            _marks.listeners.remove(self._marked)
        self._remove_fsdp_trackers()
        if self._between_steps.report["snapshots"] or self._between_steps.histories:
            self._log_between_steps(run)

    @hookimpl
    def summary_sections(self, folder: RunFolder, summary: Mapping[str, Any]) -> list[Section]:
        return _summary.sections(folder.path, summary)

    def _log_between_steps(self, run: Run) -> None:
        with tempfile.TemporaryDirectory(dir=run.process_folder, prefix=".") as scratch:
            folder = Path(scratch)
            self._between_steps.write(folder)
            _reports.convert(folder, **self._report_options())
            for path in sorted(folder.iterdir()):
                name = f"rank{run.rank}.{run.process_folder.name}.{path.name}"
                run.log_artifact(f"memprofiler/between-steps/{name}", path)

    @contextlib.contextmanager
    def _record(self, window: Window) -> Iterator[None]:
        from fkat_torch.dynamo import has_compiled_code, running_eagerly
        from fkat_torch.versions import shows_saved_tensors

        if self._options.saved_tensors and not shows_saved_tensors():
            self._options = attrs.evolve(self._options, saved_tensors=False, saved_tensor_hooks=())
            self._run.budget.leave_out("the bytes saved for backward, which torch shows only from 2.10 on.")
        self._is_asked_for = window.is_asked_for
        options = self._options
        recording = Recording(self._run, options, self._warn)
        with contextlib.ExitStack() as undo:
            if options.compiled == "eager":
                undo.enter_context(running_eagerly())
            elif has_compiled_code():
                recording.runs_compiled_code = True
                recording.note(_COMPILED)
            self._batch.enter_context(self._record_batch(recording, is_certain=True))
            undo.push(self._batch)
            undo.callback(setattr, self, "_in_window", None)
            unwatch = self._run.watch_batches(functools.partial(self._next_batch, recording))
            undo.callback(unwatch)
            self._in_window = recording
            yield
        if window.batches and not window.steps and not self._run.crash:
            recording.note(f"The window closed in the middle of step {window.last_step}, after batch {window.batches}.")
        if options.wants_cuda and not _snapshots.uses_cuda():
            self._warn("the job does not use CUDA, so the CUDA options are dropped.")
        recording.write(window.folder)
        window.report_with(_reports.convert, **self._report_options())

    def _next_batch(self, recording: Recording, batch: Any, loss: Any) -> None:
        self._batch_has_ended = True
        self._may_have_ended_late = batch is None
        self._batch.close()
        self._batch.enter_context(self._record_batch(recording, is_certain=False))

    @contextlib.contextmanager
    def _record_batch(self, recording: Recording, is_certain: bool) -> Iterator[None]:
        """Measure one batch.

        Only a window's first batch `is_certain` to run. Each further one is taken to begin when the last ends, and is
        dropped if nothing shows that it ran.
        """
        from fkat_memprofiler._modules import Measured

        run = self._run
        stage = run.stage or "train"
        function = "training_step" if stage == "train" else f"{stage}_step"
        self._batch_has_ended = False
        with recording.span(function, "") as span:
            watch = self._new_watch(recording, span)
            try:
                if watch:
                    watch.start()
                yield
                if watch and self._batch_has_ended and self._may_have_ended_late:
                    watch.drop_forward_of_next_batch()
            finally:
                measured = watch.stop() if watch else Measured({}, 0)
        has_begun = self._batch_has_ended or is_certain or measured.rows
        if not has_begun:
            return

        self._tell_what_was_missed(recording, watch)
        step = run.crash.step if run.crash else run.activity().step
        key = recording.next_key(function, step)
        if not key:
            return
        span.key = key
        recording.keep(span)
        if measured.rows:
            recording.report["modules"][key] = measured.rows
        if measured.saved_bytes and stage == "train":
            run.log_metrics({"memprofiler/saved_bytes": measured.saved_bytes})

    def _new_watch(self, recording: Recording, span: Span) -> "ModuleWatch | None":
        from fkat_memprofiler import _compiled
        from fkat_memprofiler._modules import ModuleWatch

        if not self._options.module_hooks:
            return None
        if recording.runs_compiled_code and _compiled.notices_hooks():
            return None
        after_forward = functools.partial(span.snapshot, "after_forward")
        return ModuleWatch(self._run.bridge.model, self._options, after_forward, self._is_asked_for)

    def _tell_what_was_missed(self, recording: Recording, watch: "ModuleWatch | None") -> None:
        if self._options.module_hooks and (watch is None or watch.met_compiler):
            recording.note(_COMPILING)
        if watch and not watch.has_measured_all:
            self._run.budget.leave_out("some of the model's modules, or their names, as there are too many.")
        if watch and watch.problem:
            self._warn(f"{watch.problem}. The rest of the batch is not measured.")

    @contextlib.contextmanager
    def _marked(self, function: str) -> Iterator[None]:
        """Take snapshots around code that is marked with `profiled`.

        This runs inside the script's own code, where the core does not catch a plugin's errors.
        """
        run = self._run
        now = run.activity()
        recording = self._in_window
        if recording is None and not run.driver.in_batch:
            # No schedule can select what happens outside the steps, so the first calls there are always recorded.
            recording = self._between_steps
        is_ours = threading.get_ident() == now.thread and not run.closing and current_run() is run
        key = None
        if is_ours and recording:
            key = recording.next_key(function, now.step, per_step=recording is self._in_window)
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

    def _remove_trackers_between_windows(self, batch: object, loss: object) -> None:
        if not self._in_window:
            self._remove_fsdp_trackers()

    def _remove_fsdp_trackers(self) -> None:
        fsdp = sys.modules.get("fkat_memprofiler._fsdp")
        if fsdp:
            fsdp.remove_lingering()

    def _report_options(self) -> dict[str, Any]:
        return {name: getattr(self._options, name) for name in ("formats", "units", "fsdp_table")}
