"""A learning-rate schedule that does not fit the steps that the run makes."""

from typing import NamedTuple

from fkat_audit._checks.causes import Cause, Needs
from fkat_audit._checks.curve import FEWEST_STEPS, PATIENCE, POOR, share_of_guess
from fkat_audit._study_facts import Schedule, Study

_SEVERAL_TIMES = 3
_SPENT = 0.01
"""Below this share of its highest value, the learning rate counts as used up."""
_CYCLIC = ("CyclicLR", "CosineAnnealingWarmRestarts")
_COUNT_THE_STEPS = (
    "Give it the number of updates that the run makes: the epochs times len(loader), divided by any accumulation. "
    'Call its step() after each of them, which under Lightning takes interval="step".'
)


class _Texts(NamedTuple):
    """What a finding says about one way in which a schedule does not fit."""

    message: str
    advice: str


def mismatch(study: Study, is_complete: bool) -> Cause | None:
    schedule = study.schedule
    if schedule is None or study.steps < (FEWEST_STEPS if is_complete else PATIENCE):
        return None
    # A trial of a few steps, or a job that was stopped, may well end early in its schedule.
    is_whole = is_complete and not study.was_stopped and (study.epochs > 1 or study.is_evaluated)
    texts = _spent_early(study, schedule) or _goes_round(study, schedule)
    if texts is None and schedule.is_alone and is_whole:
        texts = _never_stepped(study, schedule) or _ends_early(study, schedule)
    if texts is None:
        return None
    rates = [rate for _, rate in study.rates]
    evidence = f"The learning rate was read as {rates[0]:.3g} first, {max(rates):.3g} at most and {rates[-1]:.3g} last."
    return Cause(
        kind="schedule_mismatch",
        key="schedule",
        message=texts.message,
        advice=texts.advice,
        line=schedule.line,
        needs=Needs.NOTHING,
        evidence=evidence,
    )


def is_warming_up(study: Study) -> bool:
    rates = [rate for _, rate in study.rates]
    if len(rates) < 2:
        return False
    latest = rates[-1]
    halfway = rates[len(rates) // 2]
    return latest == max(rates) and latest > rates[0] and latest > halfway


def _is_stepped_each_batch(study: Study, schedule: Schedule) -> bool:
    return schedule.calls > (schedule.step - study.first_step) / 2


def _never_stepped(study: Study, schedule: Schedule) -> _Texts | None:
    has_moved = len({rate for _, rate in study.rates}) > 1
    if schedule.calls or has_moved or schedule.name == "ReduceLROnPlateau":
        return None
    if study.epochs < _SEVERAL_TIMES or schedule.step < study.first_step + study.steps / 2:
        return None
    return _Texts(
        f"{schedule.name} is never stepped, so the learning rate has stayed the same for {study.epochs} epochs.",
        "Call its step() after each update or each epoch, whichever it counts.",
    )


def _ends_early(study: Study, schedule: Schedule) -> _Texts | None:
    """Find a schedule that is far longer than the run. Early stopping does that on purpose, but not in the warm-up."""
    length = schedule.length
    if not length or not schedule.step:
        return None
    calls = round(schedule.calls * study.last_step / schedule.step)  # it may be gone by the end
    warm_up = schedule.warm_up or 0
    if warm_up >= length and calls <= warm_up:
        return _Texts(
            f"The schedule warms up for {warm_up:,} steps, and the run has {study.last_step:,}.",
            "Shorten the warm-up to about a tenth of the run.",
        )
    if calls * _SEVERAL_TIMES > length:
        return None
    made_for = f"{schedule.name} is made for {length:,} steps"
    if _is_stepped_each_batch(study, schedule):
        if calls >= warm_up:
            return None
        message = f"{made_for}, and the run has {calls:,}, so it ends in its warm-up."
        return _Texts(message, _COUNT_THE_STEPS)
    steps_in_an_epoch = study.steps / max(study.epochs, 1)
    counts_updates = calls < warm_up or abs(length - study.steps) <= steps_in_an_epoch
    if not counts_updates or length * 2 < study.steps or calls > study.epochs + 1:
        return None
    message = f"{made_for}, and is stepped {calls:,} times in {study.steps:,}."
    return _Texts(message, _COUNT_THE_STEPS)


def _goes_round(study: Study, schedule: Schedule) -> _Texts | None:
    """Find a cosine schedule that repeats by mistake. One whose length is a whole number of epochs is meant to."""
    length = schedule.length
    if schedule.name != "CosineAnnealingLR" or not length:
        return None
    if schedule.calls < _SEVERAL_TIMES * length or not _is_stepped_each_batch(study, schedule):
        return None
    if not study.epochs or study.steps < 2 * study.epochs:
        return None
    epochs_in_it = length * study.epochs / study.steps
    whole_epochs = round(epochs_in_it)
    if whole_epochs and abs(epochs_in_it / whole_epochs - 1) < 1 / study.epochs:
        return None
    message = (
        f"{schedule.name} is made for {length:,} steps and is stepped with every batch, so the learning rate keeps "
        "falling to its minimum and rising again."
    )
    advice = "Call its step() once for each epoch, or set T_max to the number of updates."
    return _Texts(message, advice)


def _spent_early(study: Study, schedule: Schedule) -> _Texts | None:
    rates = [rate for _, rate in study.rates]
    highest = max(rates)
    last_useful = max(index for index, rate in enumerate(rates) if rate >= _SPENT * highest)
    if schedule.name in _CYCLIC or last_useful == len(rates) - 1:
        return None
    spent_step, spent_rate = study.rates[last_useful + 1]
    if (spent_step - study.first_step) * _SEVERAL_TIMES > study.steps:
        return None
    is_each_batch = _is_stepped_each_batch(study, schedule) and study.steps > 2 * study.epochs
    if schedule.name == "ReduceLROnPlateau" and not (is_each_batch and study.epochs):
        return None  # the loss may have converged
    share = share_of_guess(study, study.looks[-_SEVERAL_TIMES:])
    if not is_each_batch and (share is None or share < POOR):
        return None
    message = (
        f"{schedule.name} has taken the learning rate from {highest:.3g} to {spent_rate:.3g} by step "
        f"{spent_step:,.0f}, so the later steps learn next to nothing."
    )
    if is_each_batch:
        advice = "It is stepped with every batch. If it counts epochs, call its step() once for each epoch."
    else:
        advice = "Let it decay more slowly: gamma is the factor that is left after each of its steps."
    return _Texts(message, advice)
