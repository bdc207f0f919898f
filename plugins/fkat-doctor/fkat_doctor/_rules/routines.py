"""validation_bound, checkpoint_bound and epoch_start: much of the run goes to what is done between steps."""

import math
import statistics
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from fkat_core import Finding, Phase, format_seconds
from fkat_doctor._limits import FEWEST_OCCASIONS, MUCH, NOTICEABLE, SHORTEST_IN_LIBRARY
from fkat_doctor._record.costs import Costs
from fkat_doctor._record.places import Line, Place, location_fields
from fkat_doctor._rules.account import Account, Claim, top_lines

# Validation is wanted for its own sake, and the more so if it comes once an epoch, or only a few times in all.
_MUCH_VALIDATION = 0.4
_MUCH_RARE_VALIDATION = 0.55
_FEW_VALIDATIONS = 4

_HOW_TO_SAVE = {
    "Trainer": "Set ModelCheckpoint(every_n_train_steps={period})",
    "TrainingArguments": 'Set save_strategy="steps" and save_steps={period}',
    None: "Save every {period} steps",
}


class _Routine(NamedTuple):
    """The words of a finding about something that is done every so many steps."""

    kind: str
    name: str
    takes: str
    other_cure: str
    phase: Phase | None = None


class _SlowStart(NamedTuple):
    """Why epochs are slow to start: a clause for the message, the advice, and the line if one is known."""

    cause: str
    advice: str
    line: Line | None = None


_VALIDATING = _Routine(
    "validation_bound",
    "the validation",
    "Validation takes",
    "Or validate on fewer samples.",
)
_SAVING = _Routine(
    "checkpoint_bound",
    "the saving",
    "Checkpoints take",
    "Or save in the background.",
    "checkpoint",
)


def validation_bound(account: Account) -> Iterator[Claim]:
    steps = [validation.step for validation in account.training.validations]
    if len(set(steps)) < FEWEST_OCCASIONS:
        return
    costs = _costs_of("validation", account)
    period = _period(steps)
    epoch = account.steps / (account.epochs + 1)
    is_by_epoch = account.epochs > 1 and period > epoch / 2 + 1
    # In full-batch training each step is an epoch.
    may_be_full_batch = period == 1 and (epoch < 2 or not account.epochs)
    is_rare = is_by_epoch or may_be_full_batch or len(steps) <= _FEW_VALIDATIONS
    least_share = _MUCH_RARE_VALIDATION if is_rare else _MUCH_VALIDATION
    if not account.takes(least_share, costs, shortest=0):
        return
    share = costs.seconds / account.seconds
    better = _affordable(period, share, multiple_of=period if is_by_epoch else 1)
    if account.setup.trainer == "TrainingArguments":
        advice = f'Set eval_strategy="steps" and eval_steps={better}'
    elif account.setup.trainer and is_by_epoch:
        advice = f"Set check_val_every_n_epoch={round(better / epoch)}"
    elif account.setup.trainer:
        batches = better * round(account.batches / account.steps)
        advice = f"Set val_check_interval={batches} and check_val_every_n_epoch=None"
    else:
        advice = f"Validate {_every(better)}"
    line = account.training.lines.get("validation") or costs.hottest_line()
    yield _too_often(_VALIDATING, account, costs, period, better, advice, line)


def checkpoint_bound(account: Account) -> Iterator[Claim]:
    steps = account.training.checkpoints
    costs = _costs_of("checkpoint", account)
    if len(set(steps)) < FEWEST_OCCASIONS or not account.takes(MUCH, costs, shortest=0):
        return
    period = _period(steps)
    better = _affordable(period, costs.seconds / account.seconds)
    advice = _HOW_TO_SAVE[account.setup.trainer].format(period=better)
    line = costs.hottest_line() or account.training.lines.get("checkpoint")
    yield _too_often(_SAVING, account, costs, period, better, advice, line)


def _too_often(
    routine: _Routine,
    account: Account,
    costs: Costs,
    period: int,
    better: int,
    advice: str,
    line: Line | None,
) -> Claim:
    """The claim about a routine that comes once in `period` steps, where `better` steps are advised."""
    each_time = account.a_step(costs.seconds * period)
    saved = costs.seconds * (1 - period / better)
    finding = Finding(
        routine.kind,
        f"{routine.takes} {account.share(costs.seconds)}: {each_time} {_every(period)}.",
        account.rank,
        phase=routine.phase,
        advice=f"{advice}. {account.saving(saved)} {routine.other_cure}",
        evidence=[account.took(costs.seconds), *top_lines(costs, routine.name)],
        cost=saved,
        key=routine.kind,
        **location_fields(line),
    )
    return Claim(finding, costs)


def epoch_start(account: Account) -> Iterator[Claim]:
    """Report epochs that are slow to start. Starting the first, and making each one's first batch, do not count."""
    epochs = account.epochs
    if epochs + 1 < FEWEST_OCCASIONS or account.steps < 2 * epochs:
        return
    costs = _costs_of("epoch_start", account)
    if _has_new_data_each_epoch(account):  # for which workers have to start anew
        costs = costs.where(lambda place: not _starts_training_workers(place))
    for_workers = costs.doing("workers", "in worker", "handover", "worker start")
    are_workers = for_workers.is_most_of(costs)
    blamed = for_workers if are_workers else costs

    a_batch = account.habit(lambda place: place.activity == "input").seconds / account.batches
    # Workers make their batches side by side, so the first takes as many times the usual wait.
    makers = max(account.setup.workers, 1) if are_workers else 1
    saved = blamed.seconds - epochs * a_batch * makers
    if saved <= 0:
        return
    needless = blamed.times(saved / blamed.seconds)
    if needless.own < SHORTEST_IN_LIBRARY * epochs or not account.takes(MUCH, needless, shortest=0):
        return

    cause, advice, line = _cause_of_slow_start(account, costs, are_workers)
    finding = Finding(
        "epoch_start",
        f"Each epoch takes {format_seconds(costs.seconds / epochs)} to get going{cause} "
        f"({account.share(costs.seconds)}).",
        account.rank,
        phase="input" if are_workers else None,
        advice=f"{advice}. {account.saving(saved)}",
        evidence=[
            f"There were {epochs + 1:,} epochs",
            account.took(costs.seconds),
            *top_lines(costs, "that time"),
        ],
        cost=saved,
        key="epoch_start",
        **location_fields(line or costs.hottest_line()),
    )
    yield Claim(finding, costs)


def _starts_training_workers(place: Place) -> bool:
    return place.doing == "worker start" and place.part != "validation"


def _has_new_data_each_epoch(account: Account) -> bool:
    return account.setup.datasets >= max(account.epochs, FEWEST_OCCASIONS)


def _cause_of_slow_start(account: Account, costs: Costs, are_workers: bool) -> _SlowStart:
    if costs.doing("gc").is_most_of(costs):
        advice = "Drop it, or call gc.freeze() before training to make it quick"
        return _SlowStart(", in a full garbage collection", advice)
    if not are_workers:
        advice = "Do this work once before training, or on another thread while the epoch before runs"
        return _SlowStart("", advice)
    setup = account.setup
    workers_persist = setup.workers_started <= max(account.epochs, setup.workers)
    if workers_persist or _has_new_data_each_epoch(account):
        advice = "Do the dataset's setup once, or make one epoch of several passes over the data"
        line = costs.doing("in worker").hottest_line()
        return _SlowStart(", waiting for its first batch", advice, line)
    loader = "validation" if costs.by_part()["validation"].is_most_of(costs) else "training"
    setting = setup.loader_setting("persistent_workers")
    advice = f"Set {setting}=True, and make the DataLoader only once"
    line = account.training.lines.get(f"{loader} loader")
    return _SlowStart(", as its DataLoader workers start anew", advice, line)


def _costs_of(activity: str, account: Account) -> Costs:
    return account.costs.where(lambda place: place.activity == activity and not place.is_hidden)


def _period(steps: Sequence[int]) -> int:
    """The steps from one occasion to the next. Samples miss some that are short, but the commonest gap is right."""
    gaps = [later - earlier for earlier, later in pairwise(sorted(set(steps)))]
    return min(statistics.multimode(gaps))


def _affordable(period: int, share: float, multiple_of: int = 1) -> int:
    """A round number of steps, at which something that has this share would hardly be noticeable."""
    to_the_rest = share / (1 - min(share, 0.999))
    affordable_to_the_rest = NOTICEABLE / (1 - NOTICEABLE)
    times_as_rare = max(to_the_rest / affordable_to_the_rest, 2)
    least = times_as_rare * period / multiple_of
    unit = 10 ** max(math.floor(math.log10(least / 2)), 0)
    return int(math.ceil(least / unit) * unit * multiple_of)


def _every(steps: int) -> str:
    return "every step" if steps == 1 else f"every {steps:,} steps"
