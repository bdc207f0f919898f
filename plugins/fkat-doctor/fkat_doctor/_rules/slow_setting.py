"""slow_setting: a switch that taxes every step."""

from collections.abc import Iterator

from fkat_core import Finding
from fkat_doctor._limits import LEAST_COST, MUCH, NOTICEABLE
from fkat_doctor._record.costs import Costs
from fkat_doctor._record.places import Line, location_fields
from fkat_doctor._rules.account import Account, Claim

_PASSES = ("forward", "backward", "optimizer", "wait")
_EFFECTS = {
    "CUDA_LAUNCH_BLOCKING": "makes the host wait for every kernel",
    "PYTORCH_NO_CUDA_MEMORY_CACHING": "sends every allocation to the driver",
    "TORCH_DISTRIBUTED_DEBUG": "adds checks to every collective",
    "PYTHONTRACEMALLOC": "records a stack for every allocation",
}


def slow_settings(account: Account) -> Iterator[Claim]:
    passes = account.habit(lambda place: place.part in _PASSES)
    yield from _anomaly_mode(account, passes)
    yield from _threads(account, passes)
    yield from _collections(account)
    yield from _variables(account)


def _anomaly_mode(account: Account, passes: Costs) -> Iterator[Claim]:
    """Report anomaly mode. Its cost is a lower bound: samples show it noting stacks, but not checking gradients."""
    noting = account.habit(lambda place: place.doing == "anomaly")
    if account.takes(NOTICEABLE / 2, noting, shortest=0, least=LEAST_COST):
        cure = "Turn it off: fkat-numerics finds NaNs for less"
        line = account.training.lines.get("anomaly")
        what = "Anomaly detection is on, and"
        yield Claim(_finding(account, what, noting.seconds, cure, line, "at least"), passes)


def _threads(account: Account, passes: Costs) -> Iterator[Claim]:
    """Report that torch has more threads than there are cores.

    The time really needed is the longer of the training thread's CPU time, and all threads' spread over the cores.
    """
    setup = account.setup
    usage = account.training.usage
    are_too_many = setup.threads != 1 and setup.threads * setup.ranks_on_node > setup.cores
    if not are_too_many or setup.device or not passes.seconds:
        return
    if usage.queued <= NOTICEABLE / 2:
        return
    needed = account.seconds * max(usage.on_cpu, usage.computing / setup.cores)
    lost = min(passes.seconds - needed, (1 - NOTICEABLE) * passes.seconds)
    if not account.takes(MUCH, passes.times(lost / passes.seconds), shortest=0):
        return

    ranks = f" in each of {setup.ranks_on_node} ranks" if setup.ranks_on_node > 1 else ""
    cores = "cores" if setup.cores > 1 else "core"
    what = f"torch runs {setup.threads} threads{ranks} on {setup.cores} {cores}, which"
    fitting = max(setup.cores // setup.ranks_on_node, 1)
    cure = f"Call torch.set_num_threads({fitting}), or set OMP_NUM_THREADS={fitting}"
    yield Claim(_finding(account, what, lost, cure, account.training.lines.get("threads")), passes)


def _collections(account: Account) -> Iterator[Claim]:
    collecting = account.habit(lambda place: place.doing == "gc")
    line = collecting.hottest_line()
    at_line = account.habit(lambda place: place.line == line)
    if line and "collect(" in line.source and account.takes(MUCH, at_line):
        cure = "Drop it, or collect once in a thousand steps"
        finding = _finding(account, "A full garbage collection", at_line.seconds, cure, line)
        yield Claim(finding, at_line)


def _variables(account: Account) -> Iterator[Claim]:
    for name, value in account.setup.variables.items():
        if "CUDA" in name and not account.setup.device:
            continue
        if "DISTRIBUTED" in name and account.world_size == 1:
            continue
        what = f"{name}={value} {_EFFECTS[name]}"
        finding = Finding(
            "slow_setting",
            f"{what}.",
            account.rank,
            advice=f"Unset {name}. Its cost cannot be measured while it is on.",
            evidence=[f"A step takes {account.a_step(account.seconds)}"],
            key=what,
            **location_fields(account.training.lines.get(name)),
        )
        idle = account.habit(lambda place: place.device == "idle" and place.activity != "input")
        yield Claim(finding, idle)


def _finding(
    account: Account,
    what: str,
    seconds: float,
    cure: str,
    line: Line | None,
    how: str = "about",
) -> Finding:
    return Finding(
        "slow_setting",
        f"{what} takes {account.a_step(seconds)} of each step ({account.share(seconds)}).",
        account.rank,
        advice=f"{cure}. {account.saving(seconds, how)}",
        evidence=[account.took(seconds)],
        cost=seconds,
        key=what,
        **location_fields(line),
    )
