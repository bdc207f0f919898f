"""cpu_starved: the job is throttled by its cgroup's quota, or was suspended. No line is at fault."""

from collections.abc import Iterator

from fkat_core import Finding, format_seconds
from fkat_doctor._analysis.cost import has_lasted, saving
from fkat_doctor._check import Check, Result, Results
from fkat_doctor._evidence.collector import Evidence

_LEAST_THROTTLED_SHARE = 0.2
_SHORTEST_SUSPENSION = 4  # times `min_pause`


class CpuStarved(Check):
    order = 180
    runs_on = ("trend",)
    per_model = False

    def check(self, final: bool, earlier: Results) -> Result:
        if self.evidence.run.local_rank:  # a node's ranks share their fate
            return Result()
        return Result([*_throttled(self.evidence, final), *_suspended(self.evidence)])


def _throttled(evidence: Evidence, final: bool) -> Iterator[Finding]:
    quota, spell = evidence.machine.quota, evidence.machine.throttling()
    if not quota or not spell.throttled:
        return
    # The CPUs that it keeps busy while it may run are throttled together, and each adds its seconds.
    wanted = max((spell.used + spell.throttled) / spell.within, 1.0)
    lost = spell.throttled / wanted
    if evidence.device.is_in_use:
        lost = min(lost, sum(seconds for one, seconds in evidence.time_use.entries().items() if one.device == "idle"))
    if lost < _LEAST_THROTTLED_SHARE * spell.within or not has_lasted(lost, final):
        return
    yield Finding(
        "cpu_starved",
        f"The job is throttled for {lost / spell.within:.0%} of the time, by its cgroup's quota of {quota:.3g} CPUs.",
        evidence.run.rank,
        advice=f"Raise the CPU limit to {max(round(wanted), int(quota) + 1)}. {saving(lost, spell.within)}",
        evidence=[
            f"The kernel counts {format_seconds(spell.throttled)} of throttling in {format_seconds(spell.within)}"
        ],
        cost=lost,
        key="throttled",
    )


def _suspended(evidence: Evidence) -> Iterator[Finding]:
    spells = evidence.sampler.suspensions
    if spells.seconds > _SHORTEST_SUSPENSION * evidence.min_pause:
        times = f" {spells.count} times, longest" if spells.count > 1 else ""
        yield Finding(
            "cpu_starved",
            f"The job was suspended{times} for {format_seconds(spells.longest)} after step {spells.step}.",
            evidence.run.rank,
            spells.step,
            advice="Your code is not at fault. Look for a scheduler that suspends jobs, a paused container, or Ctrl-Z.",
            evidence=[f"None of its threads ran for {format_seconds(spells.seconds)} in all"],
            cost=spells.seconds,
            key="suspended",
        )
