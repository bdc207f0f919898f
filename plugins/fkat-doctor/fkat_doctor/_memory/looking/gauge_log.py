"""Writes the gauges' readings to the record, and keeps what must outlast them."""

from fkat_core import Evidence
from fkat_doctor._memory import facts
from fkat_doctor._memory.facts import Allocation, Case, Reading, Room
from fkat_doctor._memory.judging.growth import least_growth
from fkat_doctor._memory.judging.verdict import judge_case

_READINGS_KEPT = 128
_CLOSED_CASES_KEPT = 8


class GaugeLog:
    """The record of every gauge. It remembers enough to say which have risen, without reading that record."""

    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self._rooms: dict[str, Room] = {}
        self._latest: dict[str, Reading] = {}
        self._lowest: dict[str, int] = {}
        self._closed: dict[tuple[str, int], Case] = {}

    def add(self, gauge: str, reading: Reading) -> None:
        latest = self._latest.get(gauge)
        if latest and latest.life != reading.life:
            self._close_case(gauge)
        elif latest and latest.progress >= reading.progress:
            return
        self._latest[gauge] = reading
        self._lowest[gauge] = min(self._lowest.get(gauge, reading.used), reading.used)
        rounded = reading._replace(seconds=round(reading.seconds, 3))
        self._evidence.append(facts.READINGS + gauge, rounded, _READINGS_KEPT)

    def add_rooms(self, rooms: dict[str, Room]) -> None:
        self._rooms |= rooms
        self._evidence.put(facts.ROOM, self._rooms)

    def add_allocations(self, gauge: str, allocations: list[Allocation]) -> None:
        self._evidence.put(facts.ALLOCATIONS + gauge, allocations)

    def has_risen(self, gauge: str) -> bool:
        """Whether the gauge has risen enough to look for a growth. That happens well before there can be a finding."""
        if gauge not in self._lowest:
            return False
        return self._latest[gauge].used - self._lowest[gauge] > worth_a_look(gauge)

    def needs_room(self, gauge: str) -> bool:
        """Whether to record how much of a gauge is left: once for each, and then only for one that has risen."""
        return gauge not in self._rooms or self.has_risen(gauge)

    def has_any_risen(self) -> bool:
        return any(map(self.has_risen, self._latest))

    def _close_case(self, gauge: str) -> None:
        """End a gauge's life. If it was leaking, keep its whole case, as later readings would crowd it out."""
        if self.has_risen(gauge):
            evidence = self._evidence.read()
            for case in facts.open_cases(evidence):
                if case.gauge == gauge and judge_case(case, evidence, rank=0):
                    self._keep(case)
        del self._lowest[gauge]
        if gauge == facts.HOST:
            self._evidence.put(facts.ALLOCATIONS + gauge, None)

    def _keep(self, case: Case) -> None:
        # Each model's leak is a finding of its own, whereas each epoch's workers repeat the same one.
        life = case.readings[-1].life if case.gauge == facts.HOST else 0
        key = (case.gauge, life)
        if key not in self._closed and len(self._closed) < _CLOSED_CASES_KEPT:
            self._closed[key] = case
            self._evidence.put(facts.CLOSED_CASES, list(self._closed.values()))


def worth_a_look(gauge: str) -> float:
    return least_growth(gauge) / 4
