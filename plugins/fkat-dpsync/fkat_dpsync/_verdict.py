"""From each rank's steps to a few figures, and from all ranks' figures to the rank that holds up the rest."""

from collections.abc import Iterable, Mapping, Sequence
from statistics import mean, median, quantiles
from typing import TypedDict

import attrs

from fkat_core import Finding, Phase, format_seconds
from fkat_torch.pipelines import name_stages

Times = Mapping[Phase, float]
"""The seconds of one step, by phase."""
MIN_STEPS = 5

_BEFORE_SYNC: tuple[Phase, ...] = ("input", "forward", "backward")
_WORK: tuple[Phase, ...] = (*_BEFORE_SYNC, "optimizer", "other")
_ADVICE = {
    "input": "Its input is slow. Look at its shard of the data, its storage and its DataLoader workers.",
    "forward": "Its forward pass is slow. Look for work that only it does, longer samples or a throttled device.",
    "backward": "Its backward pass is slow. Look for hooks that only it runs, longer samples or a throttled device.",
    "optimizer": "Its optimizer is slow. Look for an uneven split of the state, or a throttled device.",
    "other": "It is slow between steps. Look for logging or other work that only it does.",
}
_DEVICE_ADVICE = (
    "Its device has work throughout, so its Python code is not the cause. If its batches are no larger than the "
    "others', check the device's clocks, temperature and power limit, and whether another process uses it."
)
_STAGE_ADVICE = "Move layers from this stage to the others, until they all take about as long."


class Figures(TypedDict):
    """A rank's recent steps, in seconds. All are medians, except for the quartiles of its own work."""

    steps: int
    phases: dict[Phase, float]
    work: list[float]
    """The lower quartile, the median and the upper quartile of its own work."""
    sync: float
    """The time that it takes to reach the all-reduce."""
    idle: dict[Phase, float]
    """The part of each phase in which the device had no work. Empty on the host's clock."""


Group = Mapping[int, Figures]
"""The figures of some ranks that do the same work, by rank."""

ByStages = Mapping[tuple[int, ...], Group]
"""The ranks of a pipeline, by the stages that they run."""


def figures_of(steps: Sequence[Times], idle: Sequence[Times] = ()) -> Figures | None:
    """Sum up a rank's steps, or return None if there are too few."""
    if len(steps) < MIN_STEPS:
        return None
    work = [_time_in(_WORK, step) for step in steps]
    return Figures(
        steps=len(steps),
        phases=_medians((*_WORK, "wait"), steps),
        work=quantiles(work, method="inclusive"),
        sync=median(_time_in(_BEFORE_SYNC, step) for step in steps),
        idle=_medians(_WORK, idle) if idle else {},
    )


def _time_in(phases: Iterable[Phase], step: Times) -> float:
    return sum(step.get(phase, 0.0) for phase in phases)


def _medians(phases: Iterable[Phase], steps: Sequence[Times]) -> dict[Phase, float]:
    medians = {}
    for phase in phases:
        medians[phase] = median(step.get(phase, 0.0) for step in steps)
    return medians


def _median_work(figures: Figures) -> float:
    return figures["work"][1]


@attrs.frozen
class Straggler:
    """A rank that the others wait for. It holds up each step by `delay` seconds, which is `share` of a step."""

    rank: int
    phase: Phase
    delay: float
    share: float
    evidence: tuple[str, ...]
    is_device: bool
    """Its device works for longer. Otherwise its host is slow, and any device idles meanwhile."""
    stages: tuple[int, ...] = ()
    """The stages of a pipeline that are slow on all of their ranks, if that is the cause."""

    def finding(self, cost: float, key: str) -> Finding:
        if self.stages:
            who = f"Rank {self.rank}, which runs {name_stages(self.stages)} of the pipeline,"
            advice = _STAGE_ADVICE
        elif self.is_device:
            who = f"Rank {self.rank} has a slow device, which"
            advice = _DEVICE_ADVICE
        else:
            who = f"Rank {self.rank}"
            advice = _ADVICE[self.phase]
        return Finding(
            kind="straggler",
            key=key,
            rank=self.rank,
            phase=self.phase,
            cost=cost,
            message=f"{who} holds up every step by {format_seconds(self.delay)} ({self.share:.0%} of the step).",
            advice=advice,
            evidence=self.evidence,
        )


def bubble_of(by_stages: ByStages) -> float:
    """The share of a step for which the average rank of a pipeline waits."""
    ranks: list[Figures] = []
    for peers in by_stages.values():
        ranks += peers.values()
    wait = mean(figures["phases"]["wait"] for figures in ranks)
    work = mean(_median_work(figures) for figures in ranks)
    step = wait + work
    return wait / (step or 1)


def heaviest_stage(by_stages: ByStages, min_delay: float, min_share: float) -> Straggler | None:
    """The stage that the others wait for. Each is judged by its quickest rank.

    The delay is what even stages would save.
    """
    quickest = {}
    stages_of = {}
    for stages, peers in by_stages.items():
        rank = min(peers, key=lambda rank: _median_work(peers[rank]))
        quickest[rank] = peers[rank]
        stages_of[rank] = stages
    straggler = straggler_in(quickest, min_delay, min_share)
    if straggler is None:
        return None

    even_work = mean(_median_work(figures) for figures in quickest.values())
    gain = _median_work(quickest[straggler.rank]) - even_work
    share = straggler.share * gain / straggler.delay
    if gain <= min_delay or share <= min_share:
        return None
    idling = f"the average stage idles for {bubble_of(by_stages):.0%} of a step"
    return attrs.evolve(
        straggler,
        delay=gain,
        share=share,
        evidence=(*straggler.evidence, idling),
        stages=stages_of[straggler.rank],
    )


def straggler_in(group: Group, min_delay: float, min_share: float) -> Straggler | None:
    """The slowest rank, if it is slower on most steps, by enough to matter, and the others do wait."""
    if len(group) < 2:
        return None
    rank = max(group, key=lambda rank: _median_work(group[rank]))
    slow = group[rank]
    peers = [figures for other, figures in group.items() if other != rank]
    usual = _medians(slow["phases"], [peer["phases"] for peer in peers])
    delay = _median_work(slow) - median(_median_work(peer) for peer in peers)
    step = _median_work(slow) + slow["phases"]["wait"]

    its_lower_quartile = slow["work"][0]
    their_upper_quartile = median(peer["work"][2] for peer in peers)
    is_steady = its_lower_quartile > their_upper_quartile
    matters = delay > max(min_delay, min_share * step)
    others_wait = usual["wait"] >= delay / 2
    if not (is_steady and matters and others_wait):
        return None

    # Idleness is only an estimate, so it decides whose delay this is, and never whether there is one.
    usual_idle = _medians(slow["idle"], [peer["idle"] for peer in peers])
    extra_idle = {phase: idle - usual_idle[phase] for phase, idle in slow["idle"].items()}
    is_device = bool(extra_idle) and sum(extra_idle.values()) < delay / 2

    def extra_work(phase: Phase) -> float:
        extra = slow["phases"][phase] - usual[phase]
        return extra - extra_idle[phase] if is_device else extra

    phase = max(_WORK, key=extra_work)
    return Straggler(rank, phase, delay, delay / step, _evidence(slow, usual, phase), is_device)


def _evidence(slow: Figures, usual: Times, phase: Phase) -> tuple[str, ...]:
    there = format_seconds(slow["phases"][phase])
    elsewhere = format_seconds(usual[phase])
    wait = format_seconds(usual["wait"])
    evidence = [
        f"{phase} takes {there} there and {elsewhere} elsewhere",
        f"the others wait {wait} a step (medians of {slow['steps']} steps)",
    ]
    if slow["idle"]:
        idle = format_seconds(sum(slow["idle"].values()))
        evidence.append(f"these are the devices' times, and its own idles {idle}")
    return tuple(evidence)
