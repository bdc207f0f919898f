"""Who is at fault, and when it is this node's turn to say so."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import attrs

from fkat_core import Crash, Run, parse_stack
from fkat_notify._view import View

# In multiples of the option `settle`. A node that has heard another's message by its turn stays silent.
_FIRST_NODE = 1
_OTHER_NODE = 2
PATIENCE = 5
_LAST_RESORT = 8


class Turn(NamedTuple):
    """How many times `settle` to wait, and whether the message is then this folder's to send."""

    delay: float
    is_ours: bool = True


@attrs.frozen
class Verdict:
    """Who is to blame. `crash` is as in the summary.

    `is_victims` means that this crash is only a victim's, and the fault lies with one of the `silent` ranks, which have
    reported nothing.
    """

    crash: Mapping[str, Any]
    is_victims: bool = False
    silent: tuple[int, ...] = ()

    @property
    def rank(self) -> int | None:
        if self.is_victims:
            return self.silent[0] if len(self.silent) == 1 else None
        return int(self.crash["rank"])


def find(run: Run, view: View) -> Verdict | None:
    crash = view.summary()["crash"]
    if not crash:
        return None
    if crash["stuck"]:
        is_victims = view.is_partial and not crash["collective"] and _waits_for_others(crash)
    else:
        is_victims = run.world_size > 1 and _has_lost_a_peer(crash)
    reported = {failure["rank"] for failure in (crash, *crash["victims"])}
    silent = tuple(rank for rank in range(run.world_size) if rank not in reported)
    return Verdict(crash, is_victims, silent)


def _has_lost_a_peer(crash: Mapping[str, Any]) -> bool:
    return Crash(crash["cause"], crash["rank"], 0, crash["message"]).lost_a_peer


def _waits_for_others(crash: Mapping[str, Any]) -> bool:
    innermost = parse_stack(crash["stack"])[-1:]
    is_in_distributed = any("torch/distributed/" in frame.file for frame in innermost)
    return crash["phase"] == "wait" or is_in_distributed


def own_turn(view: View, world_size: int) -> float:
    """How many times `settle` a node other than the first waits. Each has its own, as several may say the same."""
    return _OTHER_NODE + 2 * min(view.ranks) / world_size


def turn(verdict: Verdict | None, view: View, world_size: int) -> Turn:
    if world_size == 1:
        return Turn(0 if verdict else PATIENCE)
    has_first = 0 in view.ranks
    if verdict and not verdict.is_victims and verdict.rank in view.ranks:
        if has_first:
            return Turn(_FIRST_NODE)
        if verdict.crash["cause"] not in ("terminated", "interrupted"):  # which all nodes get at once
            return Turn(own_turn(view, world_size))
    # The culprit's node may be gone, and it may have been the first one.
    has_last = world_size - 1 in view.ranks
    if has_last and not has_first and _may_be_the_first_rank(verdict):
        return Turn(_LAST_RESORT)
    return Turn(PATIENCE, is_ours=has_first)


def _may_be_the_first_rank(verdict: Verdict | None) -> bool:
    collective = verdict.crash["collective"] if verdict else None
    missing = collective.get("missing_ranks") if collective else None
    return not missing or 0 in missing
