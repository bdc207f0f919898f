"""Chooses what to say of how a model learns: each certain mistake, or else the one likeliest cause."""

from collections.abc import Iterator

from fkat_audit._checks.causes import Cause, Needs, is_shown
from fkat_audit._checks.curve import (
    AT_CHANCE,
    POOR,
    Curve,
    curve_of,
    describe,
    has_real_inputs,
    may_be_a_benchmark,
    share_of_guess,
)
from fkat_audit._checks.loss_misuse import misuses
from fkat_audit._checks.not_learning import reasons, unexplained
from fkat_audit._checks.schedule_mismatch import is_warming_up, mismatch
from fkat_audit._checks.suspect_input import suspect_inputs, unlike_evaluation
from fkat_audit._facts import Training
from fkat_audit._study_facts import Study
from fkat_core import Finding

_LAST_LOOKS = 3


def judge_learning(training: Training, is_explained: bool) -> Iterator[Finding]:
    """Yield the findings on how the model learns.

    `is_explained` says that another finding is why the loss does not fall. Only certain mistakes are then added.
    """
    study = training.study
    if study is None:
        return
    curve = None if is_explained else curve_of(study, training.is_complete)
    schedule = None if is_explained else mismatch(study, training.is_complete)
    candidates = [*_causes(training, study), schedule]
    causes = [cause for cause in candidates if cause and _applies(cause, study)]
    certain = {cause.key: cause for cause in causes if cause.needs is Needs.NOTHING}
    if certain:
        yield from (_finding(cause, study, None) for cause in certain.values())
        return
    if curve and not is_warming_up(study):
        cause = _explanation(causes, study, curve)
        if cause:
            yield _finding(cause, study, curve)
            return
    cause = unlike_evaluation(study)
    if cause:
        yield _finding(cause, study, None)


def is_worth_following(study: Study, has_doubts: bool) -> bool:
    """Whether to look at the loss between audits too, as it is high and a finding may come of that."""
    shares = [share_of_guess(study, [look]) or 0 for look in study.looks[-_LAST_LOOKS:]]
    if max(shares, default=0) < POOR:
        return False
    has_constant_inputs = study.inputs is not None and study.inputs.are_all_the_same
    if has_doubts or has_real_inputs(study) or has_constant_inputs:
        return True
    return any(_causes(Training(0, 0, speaks_for_itself=True), study))


def _causes(training: Training, study: Study) -> Iterator[Cause]:
    """Yield the possible causes of poor learning, the likeliest first."""
    yield from misuses(study)
    yield from suspect_inputs(training, study)
    yield from reasons(study)


def _applies(cause: Cause, study: Study) -> bool:
    return not (cause.is_usual_in_benchmarks and may_be_a_benchmark(study))


def _explanation(causes: list[Cause], study: Study, curve: Curve) -> Cause | None:
    for cause in causes:
        if is_shown(cause.needs, curve):
            return cause
    is_stuck_at_chance = curve.has_levelled_off and curve.share >= (1 + AT_CHANCE) / 2
    is_in_earnest = study.is_evaluated and has_real_inputs(study)
    return unexplained(study) if is_stuck_at_chance and is_in_earnest else None


def _finding(cause: Cause, study: Study, curve: Curve | None) -> Finding:
    message = cause.message
    evidence = [cause.evidence] if cause.evidence else []
    if curve is not None:
        symptom = f"{describe(curve, study)}."
        message = f"{symptom} {message}" if cause.kind == "not_learning" else f"{message} {symptom}"
        evidence.append(
            f"Outputs were scored against their targets in {len(study.looks)} batches, and the figure is the median "
            "of the last third of the steps. Guessing is the best answer that ignores the input."
        )
    return Finding(
        cause.kind,
        message,
        step=study.first_step,
        location=cause.line,
        advice=cause.advice,
        evidence=evidence,
        key=cause.key,
    )
