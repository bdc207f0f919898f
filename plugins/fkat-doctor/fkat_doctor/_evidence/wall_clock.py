"""Steps are stamped by the wall clock, which may jump. All of the doctor's times are those of `time.monotonic`."""

import time
from collections.abc import Sequence


class WallClock:
    def __init__(self) -> None:
        self._lead = time.time() - time.monotonic()

    def steady(self, stamps: Sequence[float]) -> list[float]:
        """Convert stamps made since the last call. If the clock has jumped, each gets the lead that puts it nearest."""
        now = time.monotonic()
        earlier_lead = self._lead
        self._lead = time.time() - now
        if abs(self._lead - earlier_lead) < 1:
            return [stamp - self._lead for stamp in stamps]
        return [min(stamp - earlier_lead, stamp - self._lead, key=lambda when: abs(now - when)) for stamp in stamps]
