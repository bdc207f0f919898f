"""Passes findings on to the run. Updates go out ever more rarely, as each is written down and sent to the sinks."""

import time
from collections.abc import Iterable
from typing import NamedTuple

from fkat_core import Finding, Run

_FIRST_WAIT, _LONGEST_WAIT = 1.0, 600.0


class _Sent(NamedTuple):
    finding: Finding
    time: float
    wait: float


class FindingThrottle:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._sent: dict[object, _Sent] = {}
        self._pending: dict[object, Finding] = {}

    def send(self, findings: Iterable[Finding], at_once: bool) -> None:
        self._pending |= {one.identity: one for one in findings}
        now = time.monotonic()
        for identity, finding in list(self._pending.items()):
            sent = self._sent.get(identity)
            if sent is None or at_once or now > sent.time + sent.wait:
                del self._pending[identity]
                if sent is None or finding != sent.finding:
                    wait = min(2 * sent.wait, _LONGEST_WAIT) if sent else _FIRST_WAIT
                    self._sent[identity] = _Sent(finding, now, wait)
                    self._run.add_finding(finding)
