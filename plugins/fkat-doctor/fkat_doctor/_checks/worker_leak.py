"""memory_leak in DataLoader workers."""

import time

from fkat_doctor._analysis.leaks import is_worth_reporting_early, leak_finding
from fkat_doctor._check import Check, Result, Results
from fkat_doctor._evidence.collector import Evidence
from fkat_doctor._evidence.growth import MB, Growth
from fkat_doctor._evidence.host_memory import host_headroom
from fkat_doctor._evidence.lines import hottest, location_fields, top_lines

_SUSPECT_GROWTH, _SUSPECT_EVENNESS, _SUSPECT_STEPS = 16 * MB, 0.2, 5  # enough for a capture
_LEAK_GROWTH, _LEAK_EVENNESS, _LEAK_STEPS = 48 * MB, 0.3, 10

_ADVICE = (
    "Either the dataset keeps what it loads, or it holds many Python objects, which a worker copies by merely "
    "reading them. Keep such data in a NumPy array, a tensor or an Arrow table."
)


class WorkerLeak(Check):
    order = 90
    per_model = False

    def __init__(self, evidence: Evidence) -> None:
        super().__init__(evidence)
        self._largest: Growth | None = None

    def check(self, final: bool, earlier: Results) -> Result:
        memory, workers = self.evidence.worker_memory, self.evidence.workers
        has_grown = memory.read_if_due() and self._note_growth()
        if not (growth := self._largest) or not (has_grown or final):
            return Result()
        headroom = host_headroom()
        if not (final or is_worth_reporting_early(growth, headroom)):
            return Result()
        lines = workers.between(0, time.monotonic()).lines
        details = ["The figure is the workers' unshared memory (USS)", *top_lines(lines, "the workers' time")]
        line = hottest(lines)[0]
        what, rank = "The DataLoader workers' memory", self.evidence.run.rank
        return Result([leak_finding(what, growth, headroom, rank, _ADVICE, details, location_fields(line))])

    def _note_growth(self) -> bool:
        """Returns whether it is the largest so far, which is kept because each epoch's workers start from nothing."""
        series = self.evidence.worker_memory.series
        if series.growth(_SUSPECT_GROWTH, _SUSPECT_EVENNESS, _SUSPECT_STEPS):
            self.evidence.sampler.capture("worker memory")
        growth = series.growth(_LEAK_GROWTH, _LEAK_EVENNESS, _LEAK_STEPS)
        if growth and (self._largest is None or growth.size > self._largest.size):
            self._largest = growth
            return True
        return False
