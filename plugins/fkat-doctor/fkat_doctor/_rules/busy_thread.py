"""busy_thread: another thread of the job takes the GIL or a core from training."""

from collections.abc import Iterator, Mapping
from typing import Any

from fkat_core import Finding, format_seconds
from fkat_doctor._limits import LASTING_COST, MUCH
from fkat_doctor._record.places import location_fields, read_line
from fkat_doctor._rules.account import Account, Claim, saving


def busy_thread(account: Account, evidence: Mapping[str, Any]) -> Iterator[Claim]:
    """Blame the busiest other thread if training lost much time waiting for the GIL or a core.

    The loss counted is no more than the time that the threads ran and, for the GIL, the time that it was hard to get.
    """
    seen = evidence.get("threads")
    if not seen or not seen["threads"]:
        return
    busiest = max(seen["threads"], key=lambda thread: thread["seconds"])
    for_gil = min(seen["stalled"], seen["gil_contested"])
    at_work = sum(thread["seconds"] for thread in seen["threads"])
    lost = min(for_gil + seen["queued_behind_own"], at_work)
    on_a_quiet_machine = seen["seconds"] - seen["queued_behind_others"]
    if lost <= max(MUCH * on_a_quiet_machine, LASTING_COST):
        return
    if for_gil >= seen["queued_behind_own"]:
        taken = "the GIL"
        advice = "Move its work to another process, such as a DataLoader worker, or let it sleep while it has none"
    else:
        taken = "a core"
        advice = "Give the job another core, or let the thread do less"
    worked = format_seconds(busiest["seconds"])
    finding = Finding(
        "busy_thread",
        f'The thread "{busiest["name"]}" takes {taken} from training, '
        f"for {lost / seen['seconds']:.0%} of the training time.",
        account.rank,
        seen.get("first_step"),
        advice=f"{advice}. {saving(lost, seen['seconds'], how='up to')}",
        evidence=[f"It was at work for {worked} of {format_seconds(seen['seconds'])}"],
        cost=lost,
        key="busy_thread",
        **location_fields(read_line(busiest["line"])),
    )
    explained = account.habit(lambda place: place.doing not in ("workers", "in worker"))
    yield Claim(finding, explained)
