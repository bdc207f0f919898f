"""input_bound: steps that spend much of their time waiting for data."""

import math

from fkat_core import Finding, format_seconds
from fkat_doctor._analysis.cost import is_worth_telling, saving
from fkat_doctor._check import Check, Result, Results
from fkat_doctor._evidence.collector import Evidence
from fkat_doctor._evidence.lines import by_line, hottest, location_fields, seconds_of, top_lines
from fkat_doctor._evidence.steps import TypicalSteps

# The wait for one batch, and its share of the step.
_SHORTEST_WAIT, _SHORT_WAIT_SHARE = 0.004, 0.4  # an ordinary DataLoader takes up to this long, much of a tiny step
_CLEAR_WAIT, _CLEAR_WAIT_SHARE = 0.010, 0.25
_WAIT_WITHOUT_A_LINE = 0.025

# The samples of the wait.
_FEWEST_SAMPLES = 5
_LEAST_OWN_SHARE = 0.6  # that is no wait for another rank
_IN_WORKERS_SHARE = 0.5
_LEAST_WORKERS_BUSY = 0.4
_WELL_EXPLAINED, _BARELY_EXPLAINED = 0.6, 0.2  # the share that is at the user's lines

# Advice on workers.
_MOST_WORKERS = 16
_WORTH_ADVISING = 0.25  # the share of the wait that more workers must save
_HANDOVER = 0.0007  # what receiving a batch from a worker costs


class InputBound(Check):
    """Suspects the input phase whenever steps wait long for it, whatever the reason."""

    order = 20
    needs = ("slowdown",)
    runs_on = ("trend",)

    def check(self, final: bool, earlier: Results) -> Result:
        evidence, typical, slowdown = self.evidence, self.evidence.typical, earlier["slowdown"]
        if typical is None or not _is_heavy(typical, typical.means["input"]):
            return Result()
        finding = _judge(evidence, typical, final)
        is_slowdown = slowdown.suspected_phase == "input" and (slowdown.findings or not final)
        if not finding or is_slowdown or not is_worth_telling(finding.cost, final):
            return Result(suspected_phase="input")
        if evidence.ranks.are_reachable:
            return Result(suspected_phase="input", for_first_rank=finding)
        return Result([finding] if evidence.run.rank == 0 else [], suspected_phase="input")


def _is_heavy(typical: TypicalSteps, wait: float) -> bool:
    a_batch = wait / typical.means["batches"]
    least_share = _CLEAR_WAIT_SHARE if a_batch > _CLEAR_WAIT else _SHORT_WAIT_SHARE
    return a_batch >= _SHORTEST_WAIT and wait >= typical.seconds * least_share


def _judge(evidence: Evidence, typical: TypicalSteps, final: bool) -> Finding | None:
    sampled, wait = [sample for sample in typical.samples if sample.phase == "input"], typical.means["input"]
    if sampled and evidence.device.is_in_use:  # only a wait that leaves it idle costs anything
        idle = [sample for sample in sampled if not (sample.is_hidden or sample.site.copying)]
        sampled, wait = idle, wait * seconds_of(idle) / seconds_of(sampled)
        if not _is_heavy(typical, wait):
            return None
    evidence.sampler.capture("input")
    own = [sample for sample in sampled if not evidence.is_waiting(sample)]
    if len(own) < _FEWEST_SAMPLES or seconds_of(own) < _LEAST_OWN_SHARE * seconds_of(sampled):
        return None
    for_workers = seconds_of(sample for sample in own if sample.site.doing == "workers")
    in_workers = for_workers > seconds_of(own) * _IN_WORKERS_SHARE
    lost = evidence.contention.between(typical.start, typical.end)
    queued = lost.share
    if in_workers:
        profile = evidence.workers.between(typical.start, typical.end, typical.covers)
        if not (profile.seconds or final or evidence.sampler.is_approximate):
            return None  # their samples are on their way
        if profile.seconds and profile.busy < _LEAST_WORKERS_BUSY:
            return None  # they keep up, and it is the handing over that is slow
        lines, queued = profile.lines, max(queued, profile.queued)
        explained = sum(lines.values()) / (profile.seconds * profile.busy or 1)
        workers, on_cpu = max(len(evidence.workers.pids), 1), profile.on_cpu / (profile.busy or 1) + profile.queued
    else:
        lines = by_line(sample for sample in own if sample.site.doing not in ("framework", "workers", "worker start"))
        explained = sum(lines.values()) / seconds_of(own)
        off_cpu = 1 - (lost.cpu + lost.queued) / (lost.within or 1)
        workers, on_cpu = 0, 1 - off_cpu * typical.seconds / typical.means["input"]
    shortest = _SHORTEST_WAIT if explained > _WELL_EXPLAINED else _WAIT_WITHOUT_A_LINE
    if wait * (1 - queued) / typical.means["batches"] < shortest:
        return None
    if explained < _BARELY_EXPLAINED:
        lines = by_line(own)
        cure = "fetch whole batches with __getitems__, or prepare the data once before training"
    else:
        cure = "make this line cheaper, or do its work once before training"
    steps = evidence.steps.count
    better, saved = _better_workers(evidence, typical, wait, workers, min(max(on_cpu, 0.01), 1.0))
    if saved > _WORTH_ADVISING * wait:
        setting = evidence.trainer.workers_setting
        how = "Set" if typical.has_loader else "Make the batches in a DataLoader, and set"
        advice = f"{how} {setting} to {better}. {saving(saved * steps, typical.seconds * steps)} Or {cure}."
    else:
        advice = (
            f"More workers would find no free core, so {cure}. {saving(wait * steps, typical.seconds * steps, True)}"
        )
    who, of = ("In each step the device", "the step") if evidence.device.is_in_use else ("The average step", "its time")
    return Finding(
        "input_bound",
        f"{who} waits {format_seconds(wait)} for its data ({wait / typical.seconds:.0%} of {of}).",
        evidence.run.rank,
        phase="input",
        advice=advice,
        evidence=[
            typical.described(),
            *top_lines(lines, "the workers' time" if in_workers and explained >= _BARELY_EXPLAINED else "the wait"),
        ],
        cost=wait * evidence.steps.count,
        key="input_bound",
        **location_fields(hottest(lines)[0]),
    )


def _better_workers(
    evidence: Evidence, typical: TypicalSteps, wait: float, workers: int, on_cpu: float
) -> tuple[int, float]:
    """How many would keep up, and the seconds that they would save a step. `on_cpu` is the share of loading that is."""
    rest = typical.seconds - wait + _HANDOVER * typical.means["batches"] * (not workers)
    loading = workers * typical.seconds or typical.means["input"]  # what one process needs for a step's data
    cores = evidence.machine.cores / evidence.machine.ranks
    shortest = max(rest, (loading * on_cpu + rest * (not evidence.device.is_in_use)) / cores, loading / _MOST_WORKERS)
    better = max(math.ceil(loading / shortest), workers + 1)
    return better, typical.seconds - max(shortest, loading / better)
