"""slow_step: a step, a checkpoint or the start of an epoch that stood still at one place."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple, cast

from fkat_core import Finding, Phase, format_seconds
from fkat_doctor._limits import DOUBT, FEWEST_OCCASIONS, NOTICEABLE
from fkat_doctor._record.costs import Cost, Costs
from fkat_doctor._record.places import Place, location_fields
from fkat_doctor._record.training import Pause
from fkat_doctor._rules.account import Account, Claim, top_lines
from fkat_doctor._rules.excess import Excess, excess_of

_LEAST_SHARE_OF_RUN = 0.001
_STEPS_LISTED = 10

_CAUSES = {
    "gc": " for garbage collection",
    "checkpoint": " for a checkpoint",
    "workers": " for a DataLoader worker",
}
_ADVICE = {
    "gc": "Call gc.freeze() once the data and the model are loaded, keep fewer Python objects alive, and drop "
    "any gc.collect() from the loop.",
    "checkpoint": "Save less, save to a local disk and copy afterwards, or save in the background.",
    "workers": "Find out what is special about this sample or file. A larger prefetch_factor hides short stalls.",
    "": "Move this work off the training thread, or do it less often.",
}


class _Stall(NamedTuple):
    """A pause for which this rank's code is to blame."""

    pause: Pause
    costs: Costs
    place: Place
    is_convincing: bool
    """Whether it deserves a finding even if it never happens again."""

    @property
    def cause(self) -> str:
        doing = "workers" if self.place.doing == "in worker" else self.place.doing
        return doing if doing in _CAUSES else ""


def slow_steps(account: Account) -> Iterator[Claim]:
    """Report pauses, with one finding for each line.

    Checkpoints make one finding, and so do garbage collections, which strike at whichever line happens to allocate.
    """
    groups: dict[object, list[_Stall]] = defaultdict(list)
    for pause in sorted(account.training.pauses, key=lambda pause: pause.span.first):
        stall = _stall_in(pause, account)
        if stall is not None:
            key = stall.cause if stall.cause in ("gc", "checkpoint") else stall.place.line
            groups[key].append(stall)
    for stalls in groups.values():
        costs = Costs()
        for stall in stalls:
            costs.add_all(stall.costs.times(1 + stall.pause.repeats))
        convincing = [stall for stall in stalls if stall.is_convincing]
        if convincing:
            yield Claim(_finding(convincing[0], stalls, costs.seconds, account), costs)
        elif len(stalls) >= FEWEST_OCCASIONS and account.takes(NOTICEABLE, costs, shortest=0):
            yield Claim(_finding(stalls[0], stalls, costs.seconds, account), costs)


def _stall_in(pause: Pause, account: Account) -> _Stall | None:
    setup = account.setup
    excess = _of_routine(pause, account) if pause.routine else _of_step(pause, account)
    place = excess.place
    if place is None or not excess.is_local or place.doing in ("handover", "compile"):
        return None
    if excess.costs.samples < FEWEST_OCCASIONS and not setup.is_approximate:
        return None  # too few to say where the time went, or whose fault it was
    own = excess.costs.own
    if own < max(setup.min_pause / 2, _LEAST_SHARE_OF_RUN * pause.age):
        return None
    if excess.costs.seconds < max(setup.min_pause, _usual_step(account)) * (1 - NOTICEABLE):
        return None
    is_convincing = excess.doubt == 1 or own > DOUBT * setup.min_pause
    return _Stall(pause, excess.costs, place, is_convincing)


def _of_step(pause: Pause, account: Account) -> Excess:
    work = account.own_work(pause.span)
    usual = Costs()
    for part, costs in work.by_part().items():
        seconds = min(pause.usual.get(part, 0.0), costs.seconds)
        usual[Place(part, part)] = Cost(seconds, seconds * costs.own_share, 0)
    return excess_of(work, usual)


def _of_routine(pause: Pause, account: Account) -> Excess:
    """How much longer a checkpoint or an epoch's start took than the others. Its costs are empty unless it stands out.

    Every job saves and starts epochs, so with no others to compare, only a long checkpoint counts.
    """
    min_pause = account.setup.min_pause
    visible = pause.span.exact().where(lambda place: not place.is_hidden)
    costs = visible.where(lambda place: not place.is_waiting_for_ranks)
    usual = sum(pause.usual.values())
    extra = costs.times(1 - usual / costs.own) if costs.own > usual else Costs()
    excess = Excess(extra.own, str(pause.routine), extra)
    if pause.usual:
        stands_out = extra.own > DOUBT * usual and extra.own > min_pause * excess.doubt
    else:
        is_much = excess.doubt == 1 or account.takes(NOTICEABLE, extra, shortest=0)
        stands_out = pause.routine == "checkpoint" and is_much and extra.own > 2 * min_pause
    return excess if stands_out else excess._replace(costs=Costs())


def _usual_step(account: Account) -> float:
    return account.step_on_device() or account.training.usual_step


def _finding(first: _Stall, stalls: list[_Stall], seconds: float, account: Account) -> Finding:
    step = first.pause.span.first
    comparison = f"a step takes {format_seconds(_usual_step(account))}"
    if first.pause.routine and first.pause.usual:
        others = "the others take" if first.cause == "checkpoint" else "other epochs start in"
        comparison = f"{others} {format_seconds(sum(first.pause.usual.values()))}"
    cause = _CAUSES.get(first.cause, "")
    paused = format_seconds(first.costs.seconds)
    message = f"Step {step} paused for {paused}{cause}, where {comparison}."
    details = [
        f"It took {format_seconds(sum(first.pause.span.phases.values()))} in all",
        *top_lines(first.costs, "the pause"),
    ]
    count = sum(1 + stall.pause.repeats for stall in stalls)
    if count > 1:
        message += f" {count} such pauses have cost {format_seconds(seconds)}."
        steps = ", ".join(str(stall.pause.span.first) for stall in stalls[:_STEPS_LISTED])
        more = " and others" if count > _STEPS_LISTED else ""
        details.append(f"It happened at steps {steps}{more}")
    return Finding(
        "slow_step",
        message,
        account.rank,
        step,
        phase=cast(Phase, "checkpoint" if first.cause == "checkpoint" else first.place.part),
        advice=_ADVICE[first.cause],
        evidence=details,
        cost=seconds,
        key={"gc": "garbage collection", "checkpoint": "checkpoint"}.get(first.cause),
        **location_fields(first.place.line),
    )
