"""Connects the parts that read each batch, track faults, trace operations and report findings."""

import contextlib
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from fkat_core import Run, StandAside, Timer, Window
from fkat_numerics._curve.follower import Follower
from fkat_numerics._curve.verdict import divergence
from fkat_numerics._records import Climb, Incident, Origin, Reading
from fkat_numerics._report.history import History
from fkat_numerics._report.recurrence import Recurrence
from fkat_numerics._report.reporter import Reporter
from fkat_numerics._watch import sources
from fkat_numerics._watch.scaler import Scaler
from fkat_numerics._watch.watch import Watch
from fkat_torch.batches import contents
from fkat_torch.dynamo import has_compiled_code, running_eagerly, would_notice_a_dispatch_mode
from fkat_torch.oddities import saved
from fkat_torch.samples import Feed

if TYPE_CHECKING:
    from fkat_numerics._trace.origins import Origins
    from fkat_numerics._trace.tracer import Tracer

_FAULTS_TO_FOLLOW_UP = 20  # after this many, a failed quick test no longer has the whole model read
_OWN_WINDOW_SECONDS = 30.0
_MOST_BATCHES_KEPT = 8
_NEVER = 86_400.0  # seconds, for a timer that is only triggered


class _OwnWindow(NamedTuple):
    """A window that the plugin has asked for itself, and the time by which it has to close."""

    window: Window
    deadline: float


class Monitor:
    """Watches one trial. It passes each reading on to be judged, and traces operations during a window."""

    def __init__(
        self,
        run: Run,
        feed: Feed,
        share: float,
        asks_for_windows: bool,
        keeps_batches: bool,
    ) -> None:
        self._run = run
        self._asks_for_windows = asks_for_windows
        self._scaler = Scaler()
        self._history = History(lambda: self._scaler.patience)
        self._recurrence = Recurrence()
        self._losses = Follower(
            run.trials.number,
            run.evidence(),
            on_change=self._ask_for_a_verdict,
            learning_rate=lambda: sources.learning_rate(run.bridge),
            optimizer_line=lambda: sources.optimizer_line(run.bridge),
        )
        self._judging: Timer | None = None
        self._batches_kept = 0
        self.reporter = Reporter(run, self._history, self._follows_a_divergence, self._climb_before)
        self.watch = Watch(run, share, feed, self._losses, self._add)
        self.watch.keep_batch = self._keep_batch if keeps_batches else None
        self._own_window: _OwnWindow | None = None
        self._origins: Origins | None = None
        self._idle_tracers: list[Tracer] = []
        # The origin and step of a bad value that the job may have caught, or crashed on, before the gradients.
        self._suspect: tuple[Origin, int] | None = None
        self._was_asked = False

    @property
    def is_over(self) -> bool:
        return self._history.is_over

    def start(self) -> None:
        self._scaler.look_out()
        self.watch.start()

    def stop(self, wait: bool) -> None:
        try:
            if not self.is_over:
                self.watch.settle(wait)
                self._history.conclude()
        finally:
            self._remove()
        self.reporter.notice()

    def finish(self) -> None:
        self._losses.finish()
        self.reporter.report(final=True)
        if self._suspect and not self.reporter.has_named_operation:
            self.reporter.add_operation(*self._suspect)
        has_found_nothing = self._was_asked and not self.reporter.has_named_operation
        if has_found_nothing and self._run.world_size == 1:
            self._run.warn("no operation in its window made the loss, the gradients or the weights non-finite.")

    @contextlib.contextmanager
    def tracing(self, window: Window) -> Iterator[None]:
        from fkat_numerics._trace.origins import Origins
        from fkat_numerics._trace.tracer import Tracer

        is_own = bool(window.hints.get("recurrence"))
        if is_own and would_notice_a_dispatch_mode():
            raise StandAside("this version of torch would compile the model again")
        if is_own:
            self._own_window = _OwnWindow(window, time.monotonic() + _OWN_WINDOW_SECONDS)
        else:
            self._own_window = None
            self._was_asked = True
        origins = Origins(lambda: self._run.driver.phase)
        self._origins = origins
        tracer = Tracer(origins)
        self.watch.origin_of = origins.of
        self.watch.is_alert = True
        with contextlib.nullcontext() if is_own else running_eagerly():
            tracer.start()
            try:
                yield
            finally:
                self._idle_tracers.append(tracer)
                self._stop_tracers()
                suspect = origins.tested
                if suspect is None and self._run.crash:
                    suspect = origins.latest
                self._note_suspect(suspect, window.last_step)
                self.watch.origin_of = None
                self._origins = None
                self._own_window = None

    def _stop_tracers(self) -> None:
        """Stop the tracers of closed windows. One that cannot be removed yet is kept, to be tried again."""
        self._idle_tracers = [tracer for tracer in self._idle_tracers if not tracer.stop()]

    def _add(self, reading: Reading) -> None:
        history = self._history
        history.add(reading)
        self._losses.add(reading, has_ruined_the_weights=history.is_over)
        self.reporter.notice()
        if history.is_over:
            self._remove()
            return
        if self._origins:
            self._after_traced_batch(self._origins, reading)
        elif history.incidents and self._asks_for_windows:
            self._ask_if_it_recurs(reading.step)
        self.watch.may_follow_up = history.faults < _FAULTS_TO_FOLLOW_UP
        has_or_wants_window = bool(self._origins or self._recurrence.wanted)
        self.watch.is_alert = history.awaits_reading or has_or_wants_window

    def _follows_a_divergence(self, incident: Incident) -> bool:
        curve = self._losses.curve
        rises = divergence(curve)
        return bool(rises) and rises[0].step < incident.began and curve.breakdown is not None

    def _climb_before(self, incident: Incident) -> Climb | None:
        climb = self._losses.climb
        if climb is None or incident.first == "batch":
            return None
        ends_in_it = incident.began <= climb.step <= incident.reading.step + 1
        return climb if ends_in_it else None

    def _ask_for_a_verdict(self) -> None:
        if self._run.closing:
            return
        if self._judging is None:
            self._judging = self._run.every(_NEVER, self._run.judge, own_thread=False)
        self._judging.trigger()

    def _keep_batch(self, step: int, batch: Any) -> None:
        if self._batches_kept < _MOST_BATCHES_KEPT:
            self._batches_kept += 1
            name = f"numerics/rank{self._run.rank}-step{step}.batch.pt"
            self._run.log_artifact(name, saved(contents(batch)), to_trackers=False)

    def _after_traced_batch(self, origins: "Origins", reading: Reading) -> None:
        self._note_suspect(origins.tested, reading.step)
        origins.sites.next_batch()
        origins.forget_freed()
        if self._own_window:
            window, deadline = self._own_window
            incidents = self._history.incidents.values()
            is_explained = all(incident.origin or incident.count == 1 for incident in incidents)
            window.is_full = is_explained or time.monotonic() > deadline

    def _note_suspect(self, origin: Origin | None, step: int) -> None:
        if origin and origin.how in ("computed", "given") and not self._suspect:
            self._suspect = origin, step

    def _ask_if_it_recurs(self, step: int) -> None:
        incidents = self._history.incidents.values()
        unexplained = (incident for incident in incidents if not self._follows_a_divergence(incident))
        self._recurrence.consider(unexplained)
        wanted = self._recurrence.wanted
        if wanted is None or step < wanted.first_step:
            return
        self._recurrence.wanted = None
        # To see into compiled code we would have to run it eagerly, which changes its results.
        if not has_compiled_code():
            self._run.request_window("numerics", wanted.steps, {"recurrence": True})

    def _remove(self) -> None:
        self.watch.stop()
        self._scaler.remove()
        self._stop_tracers()
        if self._own_window:
            self._own_window.window.is_full = True
