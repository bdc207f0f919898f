"""slow_setting: a switch that taxes every step."""

import functools
import os
import re
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from fkat_core import Finding, Frame, format_seconds
from fkat_doctor._analysis.cost import is_worth_telling, saving
from fkat_doctor._check import Check, Result, Results
from fkat_doctor._evidence.collector import Evidence
from fkat_doctor._evidence.lines import by_line, hottest, location_fields, seconds_of
from fkat_doctor._evidence.samples import Sample
from fkat_doctor._evidence.statistics import quantile
from fkat_doctor._evidence.steps import TypicalSteps

_LEAST_SHARE_ANOMALY, _LEAST_SHARE = 0.1, 0.25  # of the step
_LEAST_QUEUED_SHARE = 0.08
_CPU_TO_WAKE_A_THREAD = 12e-6  # with too few cores, a pool's threads sleep and wake for each operation
_CHECK_IN_FRAMES = 8  # the rest of what anomaly mode does for an operation costs as much as formatting so many
_MOST_OF_THE_PASSES = 0.85

# A variable, the values that turn it on, and whether it matters to this job.
_DEBUGGING: tuple[tuple[str, str, Callable[[Evidence], object], str], ...] = (
    ("CUDA_LAUNCH_BLOCKING", "1", lambda one: one.device.found, "makes the host wait for every kernel"),
    ("PYTORCH_NO_CUDA_MEMORY_CACHING", "1", lambda one: one.device.found, "sends every allocation to the driver"),
    ("TORCH_DISTRIBUTED_DEBUG", "DETAIL", lambda one: one.run.world_size > 1, "adds checks to every collective"),
    ("PYTHONTRACEMALLOC", r"[1-9]\d*", lambda _: True, "records a stack for every allocation"),
)
_UNMEASURED = "Its cost cannot be measured while it is on."


class _Tax(NamedTuple):
    what: str
    seconds: float | None
    """Of a step. None if it cannot be measured while it is on."""
    cure: str
    line: Frame | None


class SlowSetting(Check):
    order = 150
    runs_on = ("trend",)

    def check(self, final: bool, earlier: Results) -> Result:
        evidence, typical = self.evidence, self.evidence.typical
        if typical is None or evidence.run.rank:
            return Result()
        taxes = [*_anomaly_mode(evidence, typical), *_threads(evidence, typical), *_collections(typical)]
        costly = [tax for tax in taxes if is_worth_telling((tax.seconds or 0) * evidence.steps.count, final)]
        return Result([_finding(evidence, typical, tax) for tax in [*costly, *_variables(evidence)]])


def _finding(evidence: Evidence, typical: TypicalSteps, tax: _Tax) -> Finding:
    steps, cost = evidence.steps.count, tax.seconds and tax.seconds * evidence.steps.count
    takes = (
        f" takes {format_seconds(tax.seconds)} of each step ({tax.seconds / typical.seconds:.0%})"
        if tax.seconds
        else ""
    )
    return Finding(
        "slow_setting",
        f"{tax.what}{takes}.",
        evidence.run.rank,
        advice=f"{tax.cure}. {saving(cost, typical.seconds * steps) if cost else _UNMEASURED}",
        evidence=[typical.described()],
        cost=cost,
        key=tax.what,
        **location_fields(tax.line),
    )


def _anomaly_mode(evidence: Evidence, typical: TypicalSteps) -> Iterator[_Tax]:
    """It formats a stack for each operation. Samples see too little of that, as the GIL is let go only briefly."""
    if not (recording := list(filter(_records_a_stack, typical.samples))):
        if evidence.machine.anomaly_mode:
            evidence.sampler.capture("anomaly mode")
        return
    frames = quantile(len(sample.site.stack) for sample in recording) + _CHECK_IN_FRAMES
    queued = evidence.contention.between(typical.start, typical.end).share
    seconds = evidence.machine.operations_a_step * frames * _seconds_to_format_a_frame() / (1 - queued)
    seconds = min(
        seconds, _MOST_OF_THE_PASSES * (typical.means["forward"] + typical.means["backward"]), typical.exposed()
    )
    if seconds > _LEAST_SHARE_ANOMALY * typical.seconds:
        line = evidence.user_code.setting([r"detect_anomaly(\(|=)(?!False)"])
        yield _Tax("Anomaly detection is on, and", seconds, "Turn it off: fkat-numerics finds NaNs for less", line)


@functools.cache
def _seconds_to_format_a_frame() -> float:
    each = (_cpu_seconds_of(traceback.format_stack) for _ in range(7))
    return quantile(each) / (len(traceback.extract_stack()) + 2)


def _cpu_seconds_of(function: Callable[[], object]) -> float:
    began = time.thread_time()
    function()
    return time.thread_time() - began


def _records_a_stack(sample: Sample) -> bool:
    return any(
        frame.function == "format_stack" and frame.file.endswith("fx/traceback.py") for frame in sample.site.stack
    )


def _threads(evidence: Evidence, typical: TypicalSteps) -> Iterator[_Tax]:
    machine = evidence.machine
    if machine.threads == 1 or machine.threads * machine.ranks <= machine.cores or evidence.device.is_in_use:
        return
    lost, fitting = evidence.contention.between(typical.start, time.monotonic()), max(machine.cores // machine.ranks, 1)
    if lost.share < _LEAST_QUEUED_SHARE:
        return
    # The step could take what the training thread computes, or what all threads do on all the cores, or less waking.
    busy = typical.seconds * max(lost.cpu, lost.process_cpu / machine.cores) / lost.within
    computing = sum(typical.means[phase] for phase in ("forward", "backward", "optimizer", "wait"))
    waking = typical.seconds * lost.sleeps * _CPU_TO_WAKE_A_THREAD / machine.cores / lost.within
    seconds = min(max(computing - busy, waking), _MOST_OF_THE_PASSES * computing)
    if seconds > _LEAST_SHARE * typical.seconds:
        ranks = f" in each of {machine.ranks} ranks" if machine.ranks > 1 else ""
        what = f"torch runs {machine.threads} threads{ranks} on {machine.cores} core{'s' * (machine.cores > 1)}, which"
        line = evidence.user_code.setting([r"set_num_threads\(", r"(OMP|MKL)_NUM_THREADS"])
        yield _Tax(what, seconds, f"Call torch.set_num_threads({fitting}), or set OMP_NUM_THREADS={fitting}", line)


def _collections(typical: TypicalSteps) -> Iterator[_Tax]:
    collecting: Sequence[Sample] = [one for one in typical.samples if one.site.doing == "gc" and not one.is_hidden]
    line, seconds = hottest(by_line(collecting, typical.seconds / (seconds_of(typical.samples) or 1)))
    if line and len(collecting) > typical.steps / 4 and seconds > _LEAST_SHARE * typical.seconds:
        yield _Tax("A full garbage collection", seconds, "Drop it, or collect once in a thousand steps", line)


def _variables(evidence: Evidence) -> Iterator[_Tax]:
    for name, value, matters, effect in _DEBUGGING:
        given = os.environ.get(name, "").strip().upper()
        if re.fullmatch(value, given) and matters(evidence):
            yield _Tax(f"{name}={given} {effect}", None, f"Unset {name}", evidence.user_code.setting([name]))
