"""slowdown: steps, a device's work or validations that have become slower, and stay so."""

from collections.abc import Iterator, Sequence
from typing import cast

from fkat_core import Finding, Phase, format_seconds
from fkat_doctor._limits import (
    DOUBT,
    FEWEST_STEPS,
    LEAST_COST,
    MUCH,
    NOTICEABLE,
    SHORTEST,
    SLIGHTEST,
)
from fkat_doctor._record.costs import Costs
from fkat_doctor._record.places import location_fields
from fkat_doctor._record.spans import OWN_PHASES, Span, joined, without_slowest
from fkat_doctor._record.statistics import quantile
from fkat_doctor._record.training import DeviceStep
from fkat_doctor._rules.account import Account, Claim, top_lines
from fkat_doctor._rules.excess import excess_of
from fkat_doctor._rules.onset import Rise, find_rise

_BATCHES_AHEAD = 4  # for each worker


def slowdowns(account: Account) -> Iterator[Claim]:
    for claim in (_of_steps(account) or _of_device(account), _of_validations(account)):
        if claim is not None:
            yield claim


def _of_steps(account: Account) -> Claim | None:
    spans = account.training.spans
    claims = []
    for phase in OWN_PHASES:
        rise = find_rise([span.per_step(phase) for span in spans], SLIGHTEST)
        if rise:
            claims.append(_judge_rise(account, rise))
    return max(filter(None, claims), key=lambda claim: claim.costs.seconds, default=None)


def _judge_rise(account: Account, rise: Rise) -> Claim | None:
    spans = account.training.spans
    before = joined(without_slowest(spans[rise.before]))
    after = joined(without_slowest(spans[rise.after]))
    first = spans[rise.onset].first
    excess = excess_of(account.own_work(after), account.own_work(before))
    place = excess.place
    if place is None or place.doing == "compile":
        return None
    if _only_lost_its_lead(account, excess.phase, first):
        return None

    was = account.step_on_device(before=first) or _step_of(before)
    if excess.is_local and place.doing != "handover":
        is_slower = excess.costs.own > max(SLIGHTEST, MUCH * was) * excess.doubt
    else:
        is_slower = was + excess.growth > DOUBT * max(SHORTEST, was)
    slow_steps = sum(span.steps for span in spans[rise.onset :]) * rise.mean_height
    if not is_slower or excess.growth * slow_steps < LEAST_COST:
        return None

    now = account.step_on_device() or _step_of(after)
    growth = after.per_step(excess.phase) - before.per_step(excess.phase)
    grown = "Other work in the step" if excess.phase == "other" else f"The {excess.phase} phase"
    cause = ", in garbage collection" if place.doing == "gc" else ""
    where = " on the host" if account.setup.device else ""
    if rise.is_gradual:
        advice = "Look for something that this line works through and that grows with every step, such as a list."
    else:
        advice = f"Look for what changes for this line at step {first}: a schedule, a branch, or other data."
    change = _change(rise, first, was, now)
    finding = Finding(
        "slowdown",
        f"{change}. {grown} grew by {format_seconds(growth)}{where}{cause}.",
        account.rank,
        first,
        phase=cast(Phase, excess.phase),
        advice=advice,
        evidence=[*_phases_that_grew(before, after), *top_lines(excess.costs, "the growth")],
        cost=excess.growth / excess.costs.own_share * slow_steps,
        key="slowdown",
        **location_fields(place.line),
    )
    return Claim(finding, Costs(excess.costs.times(slow_steps) | account.costs.around(place.line)))


def _only_lost_its_lead(account: Account, phase: str, first: int) -> bool:
    """Whether input only seems to have slowed, because the first steps used batches that were already made.

    DataLoader workers get ahead during start-up and profiled steps.
    """
    workers = account.setup.workers
    quick_steps = first - account.training.spans[0].first
    return phase == "input" and workers > 0 and quick_steps < _BATCHES_AHEAD * (workers + 1)


def _step_of(span: Span) -> float:
    return span.own_seconds + span.per_step("wait")


def _change(rise: Rise, first: int, was: float, now: float) -> str:
    how = "have grown steadily" if rise.is_gradual else "jumped"
    return f"From step {first}, steps {how} from {format_seconds(was)} to {format_seconds(now)}"


def _phases_that_grew(before: Span, after: Span) -> Iterator[str]:
    for phase in OWN_PHASES:
        was = before.per_step(phase)
        now = after.per_step(phase)
        if now - was > NOTICEABLE * (after.own_seconds - before.own_seconds):
            yield f"{phase}: {format_seconds(was)}, then {format_seconds(now)}"


def _of_device(account: Account) -> Claim | None:
    """Report that the device's own work has become slower.

    With several ranks only the forward pass counts, as the later phases may wait for another rank.
    """
    steps = account.training.device_steps
    phases: tuple[Phase, ...] = ("forward", "backward", "optimizer")
    if account.world_size > 1:
        phases = ("forward",)
    work = [_work_in(step, phases) for step in steps]
    rise = find_rise(work, SLIGHTEST)
    if rise is None or quantile(work[rise.after]) < (1 + MUCH) * quantile(work[rise.before]):
        return None
    first = steps[rise.onset].number
    before = steps[rise.before]
    after = steps[rise.after]
    later_spans = [span for span in account.training.spans if span.first >= after[0].number]
    later = joined(later_spans).sampled if later_spans else Costs()
    if later.where(lambda place: place.device == "idle").seconds >= MUCH * later.seconds:
        return None  # it may be the host that has slowed

    was = quantile(step.seconds for step in before)
    now = quantile(step.seconds for step in after)
    cost = (now - was) * (steps[-1].number - first) * rise.mean_height
    if cost < LEAST_COST:
        return None
    work_before = {phase: _usual_work(before, phase) for phase in phases}
    work_after = {phase: _usual_work(after, phase) for phase in phases}
    evidence = []
    for phase in phases:
        earlier_work = format_seconds(work_before[phase])
        later_work = format_seconds(work_after[phase])
        evidence.append(f"{phase}: {earlier_work}, then {later_work}")
    finding = Finding(
        "slowdown",
        f"{_change(rise, first, was, now)} on the device, which is busy throughout.",
        account.rank,
        first,
        phase=max(phases, key=lambda phase: work_after[phase] - work_before[phase]),
        advice="Look for larger batches or longer sequences, or for a device that is throttled or shared. "
        "`fkat profile torchprof` shows the kernels.",
        evidence=evidence,
        cost=cost,
        key="slowdown",
    )
    return Claim(finding, Costs())


def _work_in(step: DeviceStep, phases: Sequence[Phase]) -> float:
    return sum(step.work.get(phase, 0.0) for phase in phases)


def _usual_work(steps: Sequence[DeviceStep], phase: str) -> float:
    return quantile(step.work.get(phase, 0.0) for step in steps)


def _of_validations(account: Account) -> Claim | None:
    """Report validations that keep getting longer, as when a metric is never reset."""
    validations = account.training.validations
    if len(validations) < FEWEST_STEPS or account.rank:
        return None
    seconds = [validation.own for validation in validations]
    at_first, midway, lately = map(quantile, _thirds(seconds))
    first_steps, _, last_steps = _thirds([span.own_seconds for span in account.training.spans])
    drift = max(quantile(last_steps) / (quantile(first_steps) or 1), 1.0)
    if not at_first < midway < lately or lately < 2 * at_first * drift:
        return None
    costs = account.costs.of_activity("validation")
    added = costs.times(1 - min(seconds) * len(seconds) / sum(seconds))
    if not account.takes(NOTICEABLE, added, shortest=0):
        return None
    finding = Finding(
        "slowdown",
        f"Validations have grown steadily from {format_seconds(at_first)} to {format_seconds(lately)}.",
        account.rank,
        validations[0].step,
        advice="Look for something that is never emptied between validations, such as a metric with no reset().",
        evidence=[f"Over {len(seconds)} validations", *top_lines(costs, "their time")],
        cost=added.seconds,
        key="validation",
        **location_fields(costs.hottest_line()),
    )
    return Claim(finding, costs)


def _thirds(values: Sequence[float]) -> list[Sequence[float]]:
    third = len(values) // 3
    return [values[:third], values[third : len(values) - third], values[len(values) - third :]]
