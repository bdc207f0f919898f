"""What the plugin calls in order to have time watched. `_rules.verdict` makes the findings."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from fkat_core import Phase, Run, Stage
from fkat_doctor._evidence import startup
from fkat_doctor._evidence.device import Device
from fkat_doctor._evidence.ledger import Ledger
from fkat_doctor._evidence.spy import Spy
from fkat_doctor._evidence.workers import Workers
from fkat_doctor._record import whole_run
from fkat_doctor._record.costs import Cost
from fkat_doctor._record.places import Place, line_of

if TYPE_CHECKING:
    from fkat_doctor._evidence.recorder import Recorder


class TimeWatch:
    """Watches time for one run. It is made at the start, as a trainer starts its workers before its first stage."""

    def __init__(self, run: Run, device: Device, budget: float, min_pause: float) -> None:
        self._run = run
        self._device = device
        self._budget = budget
        self._min_pause = min_pause
        self._evidence = run.evidence()
        self._startup = startup.claim()
        self._ledger = Ledger()
        self._spy = Spy()
        self._workers = Workers(self._spy.pid)
        self._recorder: Recorder | None = None

    def stage_starts(self, stage: Stage) -> None:
        self._workers.follow_spawns()
        if self._recorder is None:
            self._end_startup()
            self._recorder = self._start_recording()
        elif stage == "train" and self._recorder.has_another_model():
            self._change_model(self._recorder)
        self._recorder.stage_starts(stage)

    def stage_ends(self, stage: Stage) -> None:
        if self._recorder:
            self._recorder.stage_ends(stage)

    def add_device_step(
        self,
        step: int,
        phases: Mapping[Phase, float],
        idle: Mapping[Phase, float],
    ) -> None:
        if self._recorder:
            self._recorder.add_device_step(step, phases, idle)

    def finish(self) -> None:
        try:
            if self._recorder:
                self._recorder.finish()
            else:
                self._end_startup()
                self._evidence.put(whole_run.KEY, self._ledger.as_data())
        finally:
            self._spy.close()
            self._workers.close()

    def _end_startup(self) -> None:
        self._startup.stop()
        for (activity, frame), seconds in dict(self._startup.seconds).items():
            place = Place("startup", activity, line=line_of(frame))
            self._ledger.add(place, Cost(seconds, seconds, 1))

    def _start_recording(self) -> "Recorder":
        from fkat_doctor._evidence.recorder import Recorder

        run = self._run
        recorder = Recorder(
            run,
            self._spy,
            self._workers,
            self._device,
            self._ledger,
            self._budget,
            self._min_pause,
        )
        run.watch_batches(recorder.between_steps)
        return recorder

    def _change_model(self, recorder: "Recorder") -> None:
        """Make the final findings about the previous model, and drop its evidence to make room for the next one's."""
        from fkat_doctor._rules.verdict import Judged, judge_latest_model

        run = self._run
        recorder.conclude()
        process = Judged(run.rank, run.local_rank, run.world_size)
        recorder.start_model(judge_latest_model(self._evidence.read(), process))
