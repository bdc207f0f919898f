"""straggler: a rank that holds up the others, as rank 0 sees it from their profiles.

Ranks in step all take equally long, so what is compared is the time in which each was not waiting.
"""

import math

from fkat_core import Finding, Frame, format_seconds
from fkat_doctor._analysis.cost import is_worth_telling, saving
from fkat_doctor._check import Check, Result, Results
from fkat_doctor._evidence.collector import Evidence
from fkat_doctor._evidence.lines import (
    are_neighbours,
    hottest,
    top_lines,
)
from fkat_doctor._evidence.ranks import RankProfile
from fkat_doctor._evidence.statistics import quantile

# Which ranks are compared.
_MOST_SUSPECTS = 4
_PEERS_SHARE, _MOST_PEERS = 0.5, 16  # the fastest, which each suspect is compared with

# The delay of a step.
_SHORTEST_DELAY = 0.005
_LEAST_STEP_SHARE = 0.15
_SAMPLING_ERRORS = 2

# For a delay at one line. Net delays leave out the time spent waiting for a core.
_LINE_SHARE_OF_DELAY = 1 / 3
_EXTRA_SHARE_OF_LINE = 0.6  # of what the line costs on this rank, that it does not cost on the others
_NET_DELAY_DIRECT, _NET_DELAY_IN_LIBRARY = 0.0025, 0.015

# For a rank that is slower throughout.
_NET_DELAY_THROUGHOUT = 0.015
_RATIO_THROUGHOUT = 1.6
_FEW_STEPS_MARGIN = 20  # divided by the steps and added to the ratio, as with varying batches a few prove little

_AT_ONE_LINE = (
    "Find out why this line costs more on this rank: its share of the data, a branch on the rank, or its disk."
)
_THROUGHOUT = "This rank is slower throughout. Check the size of its batches, then its device and its node."


class Straggler(Check):
    """Suspects the ranks that are delayed now, and those that it has ever reported."""

    order = 30
    needs = ("input_bound",)
    runs_on = ("trend",)

    def __init__(self, evidence: Evidence) -> None:
        super().__init__(evidence)
        self._reported: set[int] = set()

    def check(self, final: bool, earlier: Results) -> Result:
        evidence, ranks = self.evidence, self.evidence.ranks
        if evidence.typical is None or not ranks.are_reachable:
            return Result()
        ranks.exchange(evidence.typical, evidence.steps, earlier["input_bound"].for_first_rank)
        ready = ranks.well_sampled()
        slowest = sorted(ready, key=lambda rank: -ready[rank]["own"])
        peers = slowest[-max(int(len(slowest) * _PEERS_SHARE), 1) :][:_MOST_PEERS]
        findings, suspects = [], set()
        for rank in slowest[: min(len(slowest) - len(peers), _MOST_SUSPECTS)]:
            if finding := _judge(rank, ready[rank], [ready[peer] for peer in peers]):
                suspects.add(rank)
                if is_worth_telling(finding.cost, final) or rank in self._reported:
                    self._reported.add(rank)
                    findings.append(finding)
        return Result(findings, suspected_ranks=frozenset(suspects | self._reported))


def _judge(rank: int, one: RankProfile, peers: list[RankProfile]) -> Finding | None:
    usual = quantile(peer["own"] for peer in peers)
    delay = one["own"] - usual
    net, usual_net = one["own"] * (1 - one["queued"]), quantile(p["own"] * (1 - p["queued"]) for p in peers)
    sampling_error = one["seconds"] / math.sqrt(min(one["samples"], *(peer["samples"] for peer in peers)))
    shortest = max(_SHORTEST_DELAY, _LEAST_STEP_SHARE * one["seconds"], _SAMPLING_ERRORS * sampling_error)
    if delay < shortest or not one["lines"]:
        return None
    posted = {Frame(*line): rest for line, *rest in one["lines"]}
    # Nodes may keep the script in different folders.
    names = [{(function, number): seconds for (_, number, function), seconds, *_ in p["lines"]} for p in peers]
    extra = {
        line: seconds - quantile(lines.get((line.function, line.line), 0.0) for lines in names)
        for line, (seconds, *_) in posted.items()
    }
    line, at_line = hottest(extra)
    if line is None:
        return None
    _, phase, direct, where = posted[line]
    whole = sum(seconds for other, (seconds, *_) in posted.items() if are_neighbours(line, other))
    is_at_line = at_line > max(delay * _LINE_SHARE_OF_DELAY, _EXTRA_SHARE_OF_LINE * whole)
    at_one_line = is_at_line and net - usual_net > (_NET_DELAY_DIRECT if direct else _NET_DELAY_IN_LIBRARY)
    least_ratio = _RATIO_THROUGHOUT + _FEW_STEPS_MARGIN / one["steps"]
    everywhere = net > usual_net * least_ratio and net - usual_net > _NET_DELAY_THROUGHOUT
    if not (at_one_line or everywhere):
        return None
    cost = delay * one["steps"]
    return Finding(
        "straggler",
        f"Rank {rank} holds up every step by {format_seconds(delay)} ({delay / one['seconds']:.0%} of the step).",
        rank,
        phase=phase,
        advice=f"{_AT_ONE_LINE if at_one_line else _THROUGHOUT} {saving(cost, one['seconds'] * one['steps'])}",
        evidence=[
            f"It works for {format_seconds(one['own'])} a step, and the others for {format_seconds(usual)}",
            *top_lines(extra, "its extra time"),
        ],
        cost=cost,
        key="straggler",
        **where,
    )
