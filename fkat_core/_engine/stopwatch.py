"""Times the phases of a step, and writes a record for each step and for the time between steps."""

import time
from collections import Counter

from fkat_core._engine.marks import Marks
from fkat_core._engine.progress import Progress
from fkat_core._events import PHASES, Phase
from fkat_core._store import layout, steps
from fkat_core._store.writer import Writer
from fkat_core._system import shared_state
from fkat_core._system.shared_state import SharedState

_PHASE_INDEX = {phase: index for index, phase in enumerate(PHASES)}
_LARGEST_NUMBER = 0xFFFFFFFF  # that a record has room for
_MOST_BATCHES = 0xFFFF
_SHORTEST_RECORDED = 1e-4  # seconds between two steps


class Stopwatch:
    """Books every second of the training thread to one phase of one step. The driver operates it."""

    def __init__(self, progress: Progress, writer: Writer, shared: SharedState) -> None:
        self.since = progress.step_began
        """When the current phase began."""
        self.flags = 0
        """The bits for the next step's record, such as `steps.PROFILED`."""
        self.marks: Marks | None = None
        self._progress = progress
        self._writer = writer
        self._shared = shared
        self._spent = [0.0] * len(PHASES)

    def start(self) -> None:
        """Start timing. What came before is the job's start-up, and part of no step."""
        self.since = self._progress.clock()
        self._begin_next_step()

    def switch_to(self, phase: Phase) -> None:
        progress = self._progress
        now = progress.clock()
        self._spent[_PHASE_INDEX[progress.phase]] += now - self.since
        self.since = now
        progress.phase = phase

        index = _PHASE_INDEX[phase]
        self._shared.values[shared_state.PHASE] = index
        self._shared.values[shared_state.SINCE] = now
        if self.marks is not None:
            self.marks.add(now, index)

    def backdate(self, phase: Phase, seconds: float) -> None:
        """Switch to this phase as if it had begun `seconds` ago, but no earlier than the current one began."""
        progress = self._progress
        began = max(progress.clock() - seconds, self.since)
        self._spent[_PHASE_INDEX[progress.phase]] += began - self.since
        self.since = began
        progress.phase = phase

    def set_step_aside(self) -> list[float]:
        """Start timing a new step. Return the unfinished one's seconds by phase, from which `take_step_up` goes on."""
        spent = self._spent
        self._begin_next_step()
        return spent

    def take_step_up(self, spent: list[float]) -> None:
        self._spent = spent
        self._progress.step_began = self.since - sum(spent)

    def record_step(self) -> bytes:
        progress = self._progress
        count = progress.count
        batches = min(count.batches_in_step, _MOST_BATCHES)
        count.complete_step()

        record = self._pack(count.step, self.flags | count.code, batches)
        self._writer.steps[count.stage].append(record)
        progress.add_record(record)
        self._shared.values[shared_state.STEPS_DONE] = progress.steps_done
        self.flags = 0
        self._begin_next_step()
        return record

    def record_time_between_steps(self) -> None:
        """Record the time since the last step separately, so that it does not count towards the next step."""
        progress = self._progress
        if progress.has_begun and self.since - progress.step_began > _SHORTEST_RECORDED:
            record = self._pack(progress.training.step, progress.count.code, batches=0)
            self._writer.steps[layout.BETWEEN].append(record)
            seconds = Counter(steps.StepTable(record).time_spent())
            progress.outside_steps = progress.outside_steps + seconds
        self._begin_next_step()

    def _pack(self, number: int, flags: int, batches: int) -> bytes:
        return steps.RECORD.pack(
            number & _LARGEST_NUMBER,
            steps.MARK,
            flags,
            batches,
            time.time(),
            self.since - self._progress.step_began,
            *self._spent,
            self._progress.rss,
        )

    def _begin_next_step(self) -> None:
        self._spent = [0.0] * len(PHASES)
        self._progress.step_began = self.since


class Interlude:
    """Books a block to `fkat`, and what follows to the phase that it has interrupted."""

    def __init__(self, stopwatch: Stopwatch, interrupted: Phase) -> None:
        self._stopwatch = stopwatch
        self._interrupted = interrupted

    def __enter__(self) -> None:
        self._stopwatch.switch_to("fkat")

    def __exit__(self, *_: object) -> None:
        self._stopwatch.switch_to(self._interrupted)
