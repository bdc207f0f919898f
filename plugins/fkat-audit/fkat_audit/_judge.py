"""From the audit's evidence to its findings. Nothing here or in the checks looks at the job, or needs torch."""

from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from fkat_audit import _storage
from fkat_audit._checks.curve import curve_of, may_be_a_benchmark
from fkat_audit._checks.gradients_not_cleared import judge_gradients
from fkat_audit._checks.learning import judge_learning
from fkat_audit._checks.repeated_data import judge_epochs
from fkat_audit._checks.replicas_diverged import judge_replicas
from fkat_audit._checks.shared_batches import judge_batches
from fkat_audit._checks.untrained_parameters import judge_parameters
from fkat_audit._checks.wrong_mode import judge_evaluation, judge_modes, judge_modes_of_ranks
from fkat_audit._facts import Training
from fkat_core import Finding


def judge_evidence(evidence: Mapping[str, Any], rank: int, is_over: bool = True) -> list[Finding]:
    """The findings in one rank's evidence. Each fault is reported once in a trial, where it first showed."""
    found = {}
    for trial, fields in evidence.get(_storage.EARLIER_FINDINGS, ()):
        found[trial, fields["key"]] = Finding(**fields)
    for training in _storage.stored_trainings(evidence):
        for finding in reported_findings(training, rank, is_over):
            found.setdefault((training.trial, finding.key), finding)
    return list(found.values())


def reported_findings(training: Training, rank: int, is_over: bool = True) -> Iterator[Finding]:
    """All that this rank has to say about a training. Once the run `is_over`, in whatever way, nothing will cure it."""
    if not training.speaks_for_itself:
        return
    for fields in training.passed_on:
        yield Finding(**fields)
    own = own_findings(training, rank)
    # All ranks learn alike, so only one speaks of that.
    is_explained = any(finding.kind != "duplicate_data" for finding in own)
    of_learning = list(judge_learning(training, is_explained))
    if any(finding.kind == "loss_misuse" for finding in of_learning):  # which is why no gradient comes back
        own = [finding for finding in own if finding.key not in ("no gradients", "no update")]
    yield from own
    for finding in filter(None, [*of_learning, judge_evaluation(training.study)]):
        yield _with_source(attrs.evolve(finding, rank=rank), training)
    for group in training.groups:
        findings = [
            judge_replicas(group, is_over),
            judge_batches(group),
            judge_modes_of_ranks(group),
        ]
        for finding in filter(None, findings):
            yield _with_source(finding, training)


def own_findings(training: Training, rank: int) -> list[Finding]:
    """The findings that need no other rank's evidence."""
    findings = [
        *judge_epochs(training.epochs),
        judge_gradients(training.streaks),
        *judge_modes(training),
        _judge_untrained_parameters(training),
    ]
    ranked = [attrs.evolve(finding, rank=rank) for finding in findings if finding]
    return [_with_source(finding, training) for finding in ranked]


def _judge_untrained_parameters(training: Training) -> Finding | None:
    if training.former_parameters:
        # They were at fault, and have since been replaced. Their finding stands.
        return judge_parameters(training.former_parameters, is_complete=False).finding
    if not training.parameters:
        return None
    # Some suspicions count only if the loss is poor too, and a benchmark's loss says nothing.
    study = training.study
    curve = None
    if study is not None and not may_be_a_benchmark(study):
        curve = curve_of(study, training.is_complete)
    return judge_parameters(training.parameters, training.is_complete, curve).finding


def _with_source(finding: Finding, training: Training) -> Finding:
    for location, function, source in training.lines:
        if location == finding.location:
            return attrs.evolve(finding, function=function, source=source or None)
    return finding
