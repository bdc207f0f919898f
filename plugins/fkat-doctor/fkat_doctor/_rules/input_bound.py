"""input_bound: steps that spend much of their time waiting for data."""

import math
from collections.abc import Iterator

from fkat_core import Finding
from fkat_doctor._limits import (
    CONSIDERABLE,
    LEAST_COST,
    MOST_WORKERS,
    MUCH,
    NOTICEABLE,
    SHORTEST,
    SHORTEST_IN_LIBRARY,
    SLIGHTEST,
)
from fkat_doctor._record.costs import Costs
from fkat_doctor._record.places import Place, location_fields
from fkat_doctor._rules.account import Account, Claim, top_lines

_HANDOVER = 0.0007  # what receiving a batch from a worker costs


def input_bound(account: Account) -> Iterator[Claim]:
    wait = account.habits.where(lambda place: _is_loading(place, account) and place.doing != "copy")
    if wait.doing("handover").is_most_of(wait):  # more workers or cheaper lines would not shorten that part
        wait = wait.where(lambda place: place.doing != "handover")
    at_lines = wait.where(lambda place: place.line and (place.is_direct or place.doing == "work"))
    shortest = SHORTEST if at_lines.is_most_of(wait) else SHORTEST_IN_LIBRARY
    if wait.own < shortest * account.batches:
        return
    beyond_ordinary = wait.times(1 - SLIGHTEST * account.batches / wait.own)
    if not account.takes(CONSIDERABLE, beyond_ordinary, shortest=0, least=LEAST_COST):
        return

    if at_lines.seconds > NOTICEABLE * wait.seconds:
        blamed = at_lines
        cure = "make this line cheaper, or do its work once before training"
    else:
        blamed = wait
        cure = "fetch whole batches with __getitems__, or prepare the data once before training"
    in_workers = wait.where(lambda place: place.is_waiting_for_workers).is_most_of(wait)
    who = "In each step the device" if account.setup.device else "The average step"
    whole = "the workers' time" if in_workers else "the wait"
    details = [account.took(wait.seconds), *top_lines(blamed, whole)]
    finding = Finding(
        "input_bound",
        f"{who} waits {account.a_step(wait.seconds)} for its data ({account.share(wait.seconds)}).",
        account.rank,
        phase="input",
        advice=_advice(account, wait, account.setup.workers if in_workers else 0, cure),
        evidence=[*details, *_on_other_ranks(account, wait)],
        cost=wait.seconds,
        key="input_bound",
        **location_fields(blamed.hottest_line()),
    )
    yield Claim(finding, wait)


def _is_loading(place: Place, account: Account) -> bool:
    """Whether this is a wait for data. If each step is an epoch, the wait for an epoch's first batch counts."""
    if place.is_hidden or place.is_waiting_for_ranks:
        return False
    if place.activity == "epoch_start" and account.steps < 2 * account.epochs:
        return place.part == "input"
    return place.activity == "input" and place.is_of_a_step


def _advice(account: Account, wait: Costs, workers: int, cure: str) -> str:
    better, saved = _better_workers(account, wait, workers)
    if saved < MUCH * wait.seconds:
        saving = account.saving(wait.seconds, how="up to")
        return f"More workers would find no free core, so {cure}. {saving}"
    has_loader = wait.by_part()["input"].is_most_of(wait)
    how = "Set" if has_loader else "Make the batches in a DataLoader, and set"
    setting = account.setup.loader_setting("num_workers")
    return f"{how} {setting} to {better}. {account.saving(saved)} Or {cure}."


def _better_workers(account: Account, wait: Costs, workers: int) -> tuple[int, float]:
    """How many workers would keep up with training, and the seconds that they would have saved."""
    setup = account.setup
    usage = account.training.usage
    in_steps = account.habits.where(lambda place: place.is_of_a_step or _is_loading(place, account))
    rest = in_steps.seconds - wait.seconds
    if workers:
        loading = workers * in_steps.seconds  # what one process would need
        on_cpu = usage.workers_on_cpu
    else:
        loading = in_steps.where(lambda place: place.activity in ("input", "epoch_start")).seconds
        asleep = (1 - usage.on_cpu - usage.queued) * in_steps.seconds
        on_cpu = min(max(1 - asleep / loading, 0.0), 1.0)
        rest += _HANDOVER * account.batches
    computing = loading * on_cpu
    if not setup.device:
        computing += rest
    cores = setup.cores / setup.ranks_on_node
    shortest = max(rest, computing / cores, loading / MOST_WORKERS)
    better = max(math.ceil(loading / shortest), workers + 1)
    return better, in_steps.seconds - max(shortest, loading / better)


def _on_other_ranks(account: Account, wait: Costs) -> Iterator[str]:
    waits = []
    for profile in account.training.ranks.values():
        loading = profile.usual.exact().where(lambda place: _is_loading(place, account))
        waits.append(loading.seconds / profile.usual.steps)
    if len(waits) > 1:
        our_wait = wait.seconds / account.steps
        alike = len([seconds for seconds in waits if seconds > our_wait / 2])
        compared = "" if len(waits) == account.world_size else " that were compared"
        yield f"It is so on {alike} of {len(waits)} ranks{compared}"
