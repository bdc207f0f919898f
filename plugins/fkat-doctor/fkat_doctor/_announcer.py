"""Passes findings on to the run. Updates go out ever more rarely, as each is written down and sent to the sinks."""

import time
from collections.abc import Iterable
from typing import NamedTuple

from fkat_core import Finding, Run

_FIRST_WAIT, _LONGEST_WAIT = 1.0, 600.0


class _Said(NamedTuple):
    finding: Finding
    time: float
    wait: float


class Announcer:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._said: dict[object, _Said] = {}
        self._unsaid: dict[object, Finding] = {}

    def say(self, findings: Iterable[Finding], at_once: bool) -> None:
        self._unsaid |= {(found.kind, found.rank, found.key or found.location): found for found in findings}
        now = time.monotonic()
        for identity, finding in list(self._unsaid.items()):
            said = self._said.get(identity)
            if said is None or at_once or now > said.time + said.wait:
                del self._unsaid[identity]
                if said is None or finding != said.finding:
                    wait = min(2 * said.wait, _LONGEST_WAIT) if said else _FIRST_WAIT
                    self._said[identity] = _Said(finding, now, wait)
                    self._run.add_finding(finding)
