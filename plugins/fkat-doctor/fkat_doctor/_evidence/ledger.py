"""Books every sample of the run, for the summary's hotspots and its table of time."""

import re
from typing import Any

from fkat_doctor._record.costs import Cost, Costs
from fkat_doctor._record.places import Place, location_fields
from fkat_doctor._record.spans import added
from fkat_doctor._record.whole_run import Row

_ROWS_KEPT = 120
_BEFORE_PACKAGE = re.compile(r".*-packages/")


class Ledger:
    """Adds up the sampled seconds of the whole run by place, beside the exact seconds of each part."""

    def __init__(self) -> None:
        self._costs = Costs()
        self._recorded: dict[str, float] = {}
        self._since_epoch = Costs()
        self._epoch_ended_at = 0

    def add(self, place: Place, cost: Cost, step: int = 0) -> None:
        """Add a sample's cost at a place. `step` is the number of steps that were complete when it was taken.

        Time after an epoch is held back, as it counts as the start of the next epoch only if another step follows.
        """
        if step != self._epoch_ended_at:
            self._costs.add_all(self._since_epoch)
            self._since_epoch = Costs()
            self._epoch_ended_at = step
        follows_an_epoch = place.part == "other" and place.activity == "epoch_start"
        costs = self._since_epoch if follows_an_epoch else self._costs
        device = place.device if place.device in (None, "idle") else "busy"
        costs.add(place._replace(device=device, is_direct=False, is_plain_work=False), cost)
        if len(costs) > 16 * _ROWS_KEPT:
            costs.keep_costliest(8 * _ROWS_KEPT)

    def add_recorded(self, parts: dict[str, float]) -> None:
        self._recorded = added(self._recorded, parts)

    def as_data(self) -> dict[str, Any]:
        costs = self._costs.with_workers_lines()
        for place, cost in self._since_epoch.items():
            costs.add(place._replace(activity="other"), cost)
        costs.keep_costliest(_ROWS_KEPT)
        rows = [_row(place, cost) for place, cost in costs.items()]
        return {"rows": rows, "recorded": self._recorded}


def _row(place: Place, cost: Cost) -> Row:
    library = location_fields(place.library)
    if library:
        library["location"] = _BEFORE_PACKAGE.sub("", library["location"])
    return Row(
        place.part,
        place.activity,
        round(cost.seconds, 4),
        device_is_busy=place.device == "busy",
        library=library or None,
        **location_fields(place.line),
    )
