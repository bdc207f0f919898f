"""Who is at fault, and when it is this node's turn to say so."""

from collections.abc import Mapping
from typing import Any

import attrs

from fkat_core import Crash, Run, parse_stack
from fkat_notify._view import View

# In multiples of the option `settle`. A node that has heard another's message by its turn stays silent.
_FIRST_NODE, _OTHER_NODE, PATIENCE, _LAST_RESORT = 1, 2, 5, 8


@attrs.frozen
class Verdict:
    """`crash` is as in the summary. If it `is_victims`, the fault lies with one of the `silent` ranks."""

    crash: Mapping[str, Any]
    is_victims: bool = False
    silent: tuple[int, ...] = ()

    @property
    def rank(self) -> int | None:
        if self.is_victims:
            return self.silent[0] if len(self.silent) == 1 else None
        return int(self.crash["rank"])


def find(run: Run, view: View) -> Verdict | None:
    if not (crash := view.summary()["crash"]):
        return None
    if crash["stuck"]:
        is_victims = view.is_partial and not crash["collective"] and _waits_for_others(crash)
    else:
        is_victims = run.world_size > 1 and Crash(crash["cause"], crash["rank"], 0, crash["message"]).lost_a_peer
    reported = {one["rank"] for one in (crash, *crash["victims"])}
    return Verdict(crash, is_victims, tuple(rank for rank in range(run.world_size) if rank not in reported))


def _waits_for_others(crash: Mapping[str, Any]) -> bool:
    innermost = parse_stack(crash["stack"])[-1:]
    return crash["phase"] == "wait" or any("torch/distributed/" in frame.file for frame in innermost)


def own_turn(view: View, world_size: int) -> float:
    """For a node other than the first. Several may have the same to say, so each gets a moment of its own."""
    return _OTHER_NODE + 2 * min(view.ranks) / world_size


def turn(verdict: Verdict | None, view: View, world_size: int) -> tuple[float, bool]:
    """How many times `settle` to wait, and whether the message is then this folder's to send."""
    if world_size == 1:
        return 0 if verdict else PATIENCE, True
    has_first = 0 in view.ranks
    if verdict and not verdict.is_victims and verdict.rank in view.ranks:
        if has_first:
            return _FIRST_NODE, True
        if verdict.crash["cause"] not in ("terminated", "interrupted"):  # which all nodes get at once
            return own_turn(view, world_size), True
    # The culprit's node may be gone, and it may have been the first one.
    missing = ((verdict and verdict.crash["collective"]) or {}).get("missing_ranks")
    if not has_first and world_size - 1 in view.ranks and (not missing or 0 in missing):
        return _LAST_RESORT, True
    return PATIENCE, has_first
