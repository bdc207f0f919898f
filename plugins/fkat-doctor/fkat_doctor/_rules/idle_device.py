"""host_bound, and input_bound for a slow copy: the device idles because the host does not feed it."""

from collections.abc import Iterator
from typing import cast

from fkat_core import Finding, Phase
from fkat_doctor._limits import FEWEST_OCCASIONS, FEWEST_STEPS, MUCH, NOTICEABLE, SHORTEST
from fkat_doctor._record.costs import Cost, Costs
from fkat_doctor._record.places import WORKING, Place, location_fields
from fkat_doctor._record.training import Visits
from fkat_doctor._rules.account import Account, Claim, top_lines

_FEWER_LAUNCHES = 'a larger batch size, torch.compile, or CUDA graphs as with mode="reduce-overhead"'


def slow_copy(account: Account) -> Iterator[Claim]:
    copying = account.habits.where(lambda place: place.doing == "copy" and place.is_of_a_step)
    costly = copying.where(lambda place: place.device == "idle")
    costly.add_all(_on_the_bus(account, copying))
    if not account.takes(NOTICEABLE, costly):
        return
    pinning = account.setup.loader_setting("pin_memory")
    finding = Finding(
        "input_bound",
        f"Each step takes {account.a_step(costly.seconds)} to copy its batch to the device "
        f"({account.share(costly.seconds)}).",
        account.rank,
        phase="input",
        advice=f"Use pinned memory: set {pinning}=True, and copy with non_blocking=True. "
        f"{account.saving(costly.seconds, how='up to')} "
        "Or send fewer bytes, such as uint8 images, and convert them on the device.",
        evidence=[account.took(costly.seconds), *top_lines(costly, "the copying")],
        cost=costly.seconds,
        key="copy to the device",
        **location_fields(costly.hottest_line()),
    )
    yield Claim(finding, Costs(costly | _idle(account)))


def _on_the_bus(account: Account, copying: Costs) -> Costs:
    """The part of the time in blocking copies that goes to the transfer itself.

    A blocking copy also waits for all earlier work, so its own time begins once the device has caught up with the host.
    """
    after_a_module = set()
    for visits in account.training.visits:
        if visits.place.doing == "copy" and visits.after_module > MUCH * visits.entries:
            after_a_module.add(visits.place.line)
    while_working = copying.where(lambda place: place.device in WORKING)
    blocked = while_working.where(lambda place: place.line not in after_a_module)
    level = blocked.where(lambda place: place.device == "level")
    if level.samples < FEWEST_STEPS:
        return Costs()
    # Only in the steps that are timed is it known whether the device is level or behind.
    told_apart = blocked.where(lambda place: place.device != "busy")
    return level.times(blocked.seconds / told_apart.seconds)


def host_bound(account: Account) -> Iterator[Claim]:
    """Report a device that idles, because of a synchronisation in each step or because launches are too slow.

    Without the synchronisation, the host's work would overlap the device's.
    """
    idle = _idle(account)
    if not idle.seconds or account.seconds < SHORTEST * account.steps:
        return
    working = idle.where(lambda place: place.activity != "input" and place.doing != "copy")
    waiting = _waits_for_device(account)
    gain = idle.times(min(waiting.seconds / idle.seconds, 1.0))
    # Such input would still be too slow without the wait.
    is_input = working.seconds < idle.seconds / 2 and waiting.seconds < idle.seconds
    if account.takes(NOTICEABLE, gain, shortest=0) and not is_input:
        yield Claim(_synchronisation_finding(account, waiting, idle, gain.seconds), gain)
        if working.seconds:
            working = working.times(max(1 - gain.seconds / working.seconds, 0.0))
    if account.takes(MUCH, working.times(working.own_share), shortest=0):
        yield Claim(_slow_launches_finding(account, working), working)


def _idle(account: Account) -> Costs:
    return account.habit(lambda place: place.device == "idle" and not account.may_wait(place))


def _waits_for_device(account: Account) -> Costs:
    """The time at the lines where the host waits for the device to finish.

    The device is busy as long as the host stays at such a line, and has nothing left as the host goes on.
    A host that waits for room in the launch queue, or works while the device does, leaves it busy.
    """
    sampled = 0.0
    for span in account.training.spans:
        sampled += span.sampled.where(lambda place: place.is_of_a_step).seconds
    scale = account.habits.where(lambda place: place.is_of_a_step).seconds / sampled
    waiting = Costs()
    for visits in filter(_is_synchronising, account.training.visits):
        waiting.add(visits.place, Cost(visits.working, visits.working, visits.exits).times(scale))
    return waiting


def _is_synchronising(visits: Visits) -> bool:
    place = visits.place
    is_loading = place.activity == "input" and place.doing != "copy"
    if place.is_waiting_for_ranks or is_loading:
        return False
    is_busy = visits.working >= (1 - MUCH) * visits.seconds
    return is_busy and visits.exits >= FEWEST_OCCASIONS and visits.drained >= visits.exits / 2


def _synchronisation_finding(account: Account, waiting: Costs, idle: Costs, gain: float) -> Finding:
    place = max(waiting, key=lambda place: waiting[place])
    advice = "Keep such values on the device, and read them once in 50 steps or so"
    if place.doing == "copy":
        pinning = account.setup.loader_setting("pin_memory")
        advice = f"Set {pinning}=True, and copy with non_blocking=True"
    return Finding(
        "host_bound",
        f"A synchronisation in every step leaves the device idle for {account.a_step(idle.seconds)} "
        f"({account.share(idle.seconds)}), as the host cannot work ahead.",
        account.rank,
        phase=cast(Phase, place.part),
        advice=f"{advice}. {account.saving(gain)}",
        evidence=[
            f"The host waits here for {account.a_step(waiting.seconds)} a step, until the device has no work",
            *top_lines(idle, "the idle time"),
        ],
        cost=gain,
        key="synchronisation",
        **location_fields(place.line),
    )


def _slow_launches_finding(account: Account, working: Costs) -> Finding:
    place = working.hottest() or Place("other", "other")
    advice = f"Give it more work for each launch, with {_FEWER_LAUNCHES}"
    if place.is_direct and working.around(place.line).is_most_of(working):
        advice = f"Make this line cheaper, or move it off the training thread. If it has kernels, try {_FEWER_LAUNCHES}"
    return Finding(
        "host_bound",
        f"The device idles for {account.a_step(working.seconds)} of each step ({account.share(working.seconds)}), "
        "as Python does not launch work fast enough.",
        account.rank,
        phase=cast(Phase, place.part),
        advice=f"{advice}. {account.saving(working.seconds, how='up to')}",
        evidence=[account.took(working.seconds), *top_lines(working, "the idle time")],
        cost=working.seconds,
        key="host_bound",
        **location_fields(place.line),
    )
