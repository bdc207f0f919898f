"""host_bound: the device idles because the host does not feed it, or stops to wait for it in each step."""

import math
from collections.abc import Iterator

from fkat_core import Finding, Frame, format_seconds
from fkat_doctor._analysis.cost import has_lasted, saving
from fkat_doctor._analysis.synchronisations import synchronising
from fkat_doctor._check import Check, Result, Results
from fkat_doctor._evidence.collector import Evidence
from fkat_doctor._evidence.lines import by_line, hottest, location_fields, seconds_of, top_lines, typical_of
from fkat_doctor._evidence.samples import Sample
from fkat_doctor._evidence.stacks import ROUTINE
from fkat_doctor._evidence.steps import TypicalSteps
from fkat_doctor._evidence.user_code import SETTINGS

# Shares of the step, less their sampling error and the time spent waiting for a core.
_LEAST_GAIN_WITHOUT_WAITING, _LEAST_IDLE = 0.15, 0.25
_FEWEST_SAMPLES = 50
_AT_ONE_LINE = 0.5

_FEWER_LAUNCHES = 'a larger batch size, torch.compile, or CUDA graphs as with mode="reduce-overhead"'


class HostBound(Check):
    order = 160
    needs = ("slowdown", "slow_copy", "straggler", "slow_setting")
    runs_on = ("trend",)

    def check(self, final: bool, earlier: Results) -> Result:
        evidence, typical = self.evidence, self.evidence.typical
        if typical is None or evidence.run.rank or not evidence.device.ask:
            return Result()
        idle = [
            sample
            for sample in typical.samples
            if sample.device == "idle" and sample.site.doing not in ROUTINE and not _waits_for_peers(evidence, sample)
        ]
        if typical.a_step(idle) < _LEAST_GAIN_WITHOUT_WAITING * typical.seconds:
            return Result()
        evidence.sampler.capture("idle device")
        is_explained = any(earlier[name].findings for name in ("slowdown", "slow_setting")) or (
            earlier["slow_copy"].suspected_phase or earlier["straggler"].suspected_ranks
        )
        may_be_explained = earlier["slowdown"].suspected_phase or (
            evidence.ranks.are_reachable and len(evidence.ranks.well_sampled()) < 2
        )
        if is_explained or (may_be_explained and not final) or len(typical.samples) < _FEWEST_SAMPLES:
            return Result()
        return Result([found for found in _findings(evidence, typical, idle) if has_lasted(found.cost, final)])


def _waits_for_peers(evidence: Evidence, sample: Sample) -> bool:
    marks_waits = bool(evidence.typical and evidence.typical.means["wait"])
    return evidence.run.world_size > 1 and sample.waits_for_peers(in_backward=not marks_waits)


def _findings(evidence: Evidence, typical: TypicalSteps, idle: list[Sample]) -> Iterator[Finding]:
    queued = evidence.contention.between(typical.start, typical.end).share

    def is_at_least(share: float, seconds: float) -> bool:
        found = min(seconds / typical.seconds, 1.0)
        return (found - math.sqrt(found * (1 - found) / len(typical.samples))) * (1 - queued) >= share

    waiting = synchronising(typical)
    working = [sample for sample in idle if sample.phase != "input" and not sample.site.copying]
    # Without the wait the host's work would overlap the device's. Input that would still be too slow is the cause.
    gain, left = min(typical.a_step(waiting), typical.a_step(idle)), typical.a_step(working)
    is_input = left < typical.a_step(idle) / 2 and gain < typical.a_step(idle)
    if is_at_least(_LEAST_GAIN_WITHOUT_WAITING, gain) and not is_input:
        yield _for_waiting(evidence, typical, waiting, idle, gain)
        left -= gain
    if left > 0 and is_at_least(_LEAST_IDLE, left):
        yield _for_working(evidence, typical, working, left)


def _for_waiting(
    evidence: Evidence, typical: TypicalSteps, waiting: list[Sample], idle: list[Sample], gain: float
) -> Finding:
    lines, steps = by_line(waiting), evidence.steps.count
    line = max(lines, key=lines.__getitem__, default=None)
    sample = typical_of(waiting, line) or waiting[0]
    advice = "Keep such values on the device, and read them once in 50 steps or so"
    if sample.site.copying:
        advice = f"Set {evidence.trainer.loader_setting('pin_memory')}=True, and copy with non_blocking=True"
    return Finding(
        "host_bound",
        f"A synchronisation in every step leaves the device idle for {format_seconds(typical.a_step(idle))} "
        f"({typical.a_step(idle) / typical.seconds:.0%} of the step), as the host cannot work ahead.",
        evidence.run.rank,
        phase=sample.phase,
        advice=f"{advice}. {saving(gain * steps, typical.seconds * steps)}",
        evidence=[
            f"The host waits here for {format_seconds(typical.a_step(waiting))} a step, until the device has no work",
            *top_lines(by_line(idle), "the idle time"),
        ],
        cost=gain * steps,
        key="synchronisation",
        **location_fields(_shown(evidence, sample)),
    )


def _for_working(evidence: Evidence, typical: TypicalSteps, working: list[Sample], seconds: float) -> Finding:
    lines, steps = by_line(working), evidence.steps.count
    line, at_line = hottest(lines)
    sample = typical_of(working, line) or working[0]
    advice = f"Give it more work for each launch, with {_FEWER_LAUNCHES}"
    if sample.site.direct and at_line > _AT_ONE_LINE * seconds_of(working):
        advice = f"Make this line cheaper, or move it off the training thread. If it has kernels, try {_FEWER_LAUNCHES}"
    return Finding(
        "host_bound",
        f"The device idles for {format_seconds(seconds)} of each step ({seconds / typical.seconds:.0%}), "
        "as Python does not launch work fast enough.",
        evidence.run.rank,
        phase=sample.phase,
        advice=f"{advice}. {saving(seconds * steps, typical.seconds * steps, at_most=True)}",
        evidence=[typical.described(), *top_lines(lines, "the idle time")],
        cost=seconds * steps,
        key="host_bound",
        **location_fields(_shown(evidence, sample)),
    )


def _shown(evidence: Evidence, sample: Sample) -> Frame | None:
    is_trainers_logging = sample.site.in_trainer and sample.site.logging
    return (evidence.user_code.setting(SETTINGS["logging"]) if is_trainers_logging else None) or sample.site.frame
