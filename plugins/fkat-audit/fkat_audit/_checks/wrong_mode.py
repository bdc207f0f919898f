"""Weights that are trained while their dropout or batch norm is in eval mode, or evaluated while it is not.

The first is often meant, as for a pretrained encoder or to switch dropout off. So there must be a sign that it is not.
"""

from collections.abc import Iterator

import attrs

from fkat_audit._facts import LearningInEval, RankGroup, Training
from fkat_audit._study_facts import Evaluation, Study
from fkat_audit._wording import counted, listed
from fkat_core import Finding


def judge_modes(training: Training) -> Iterator[Finding]:
    for part in training.learning_in_eval:
        dropouts, norms = _not_meant(part, _is_stray(part, training))
        if dropouts or norms:
            yield _finding(part, dropouts, norms)


def judge_modes_of_ranks(group: RankGroup) -> Finding | None:
    """Find dropout that is off on some ranks and on in others, which nobody does on purpose."""
    part = group.part_in_eval
    if part is None or group.kind == "unwrapped":
        return None
    dropouts = [name for name in part.dropouts if name in part.follows_trained]
    if not dropouts:
        return None
    return attrs.evolve(_finding(part, dropouts, []), rank=group.rank_in_eval)


def _finding(part: LearningInEval, dropouts: list[str], norms: list[str]) -> Finding:
    effects = []
    if dropouts:
        effects.append(counted(len(dropouts), "dropout layer", "does nothing", "do nothing"))
    if norms:
        effects.append(counted(len(norms), "batch norm layer", "keeps", "keep") + " old statistics")
    return Finding(
        "wrong_mode",
        f"At step {part.step:,}, {part.name} is trained in eval mode: {' and '.join(effects)}.",
        step=part.step,
        location=part.line,
        advice=_advice(part),
        evidence=f"Its weights changed while {listed([*dropouts, *norms], 10)} stayed in eval mode.",
        key=f"mode of {part.name}",
    )


def _is_stray(part: LearningInEval, training: Training) -> bool:
    """Whether `eval()` stands alone before plain supervised training, which is what dropout is for.

    Those who mean it have batch norm to freeze, train on rollouts or with a loss of their own, or call it where the
    model is made. The last counts only in a job that never checks how its model generalises.
    """
    study = training.study
    if part.batch_norms or not part.is_set_by_a_statement:
        return False
    if not (study and study.is_supervised and study.main_term) or study.main_term.is_chosen:
        return False
    is_fed_by_a_loader = any(epoch.advances > 1 for epoch in training.epochs)
    return part.is_set_late or (is_fed_by_a_loader and study.is_evaluated)


def _not_meant(part: LearningInEval, is_stray: bool) -> tuple[list[str], list[str]]:
    """The dropout and the batch norm layers that seem to be in eval mode by mistake."""
    if part.learnt_in_train_mode:
        return part.dropouts, part.batch_norms
    dropouts = [name for name in part.dropouts if name in part.follows_trained]
    norms = [name for name in part.batch_norms if name in part.follows_trained]
    if part.is_from_pretrained:
        return dropouts, norms
    if not part.is_all_that_learns:
        return [], []
    if norms and part.has_no_statistics:
        return dropouts, norms
    # Statistics that came with the weights are often kept on purpose.
    if part.is_left_by_evaluation or is_stray:
        return dropouts, []
    return [], []


def _advice(part: LearningInEval) -> str:
    if part.learnt_in_train_mode:
        return "It was trained in train mode before. Call .train() on it again after each evaluation."
    if part.is_from_pretrained:
        return "from_pretrained returns the model in eval mode. Call .train() on it before training."
    return (
        "Call .train() on it before training, and again after each evaluation. If dropout is not wanted, set its "
        "probability to 0."
    )


def judge_evaluation(study: Study | None) -> Finding | None:
    """Find an evaluation in train mode. Only supervised jobs count, as generators, teachers and policies mean it."""
    if study is None or not study.is_supervised:
        return None
    if study.main_term and study.main_term.is_chosen:
        return None
    of_model = _judge_pass(study.evaluation, "the model")
    return of_model or _judge_pass(study.evaluation_of_copy, "a reloaded copy of the model")


def _judge_pass(evaluation: Evaluation | None, subject: str) -> Finding | None:
    if evaluation is None or evaluation.is_repeated:
        return None
    effects = []
    if evaluation.dropouts:
        layers = counted(len(evaluation.dropouts), "dropout layer", "drops", "drop")
        effects.append(f"{layers} at random")
    if evaluation.batch_norms:
        layers = counted(len(evaluation.batch_norms), "batch norm layer", "learns", "learn")
        effects.append(f"{layers} from its data")
    if evaluation.in_training and effects:
        message = f"After step {evaluation.step:,}, {subject} is evaluated in train mode: {' and '.join(effects)}."
        advice = "Call .eval() on it before evaluating it, and .train() before training it. no_grad does not do that."
        evidence = f"{listed([*evaluation.dropouts, *evaluation.batch_norms], 10)} ran in train mode in that pass."
        line = evaluation.line
    elif evaluation.stray_dropout_line:
        message = f"{subject.capitalize()} is evaluated in eval mode, and a dropout still drops at random."
        advice = "Pass training=self.training to F.dropout, or make an nn.Dropout in the constructor and call that."
        evidence = f"It was active in the evaluation after step {evaluation.step:,}."
        line = evaluation.stray_dropout_line
    else:
        return None
    return Finding(
        "wrong_mode",
        message,
        step=max(evaluation.step, 1),
        location=line,
        advice=advice,
        evidence=evidence,
        key="evaluation",
    )
