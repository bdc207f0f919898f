"""Inputs and targets that are constant, badly scaled, sorted, or scaled differently for evaluation."""

from collections.abc import Iterator

from fkat_audit._checks.causes import Cause, Needs
from fkat_audit._checks.curve import FEWEST_STEPS, has_real_inputs
from fkat_audit._facts import Training
from fkat_audit._pooling import pooled
from fkat_audit._study_facts import Study, Values

_LARGE = 20.0
_SMALL = 0.01
"""The limits of well-scaled values, as layers are initialised for numbers of about 1."""
_UNLIKE = 3.0
"""A factor between standard deviations."""
_MOSTLY = 0.75


def suspect_inputs(training: Training, study: Study) -> Iterator[Cause]:
    loader_line = next((epoch.loader.line for epoch in training.epochs if epoch.advances > 1), None)
    yield from _labels(study, loader_line)
    yield from _inputs(study, loader_line)
    yield from _targets(study)


def _summary(values: Values) -> str:
    return f"a mean of {values.mean:.3g} and a standard deviation of {values.spread:.3g}"


def _labels(study: Study, loader_line: str | None) -> Iterator[Cause]:
    targets = study.targets
    term = study.main_term
    if not (targets and term and study.is_supervised and study.steps >= FEWEST_STEPS):
        return
    line = loader_line or term.line
    if targets.unmixed_classes > 1 and targets.unmixed_batches >= _MOSTLY * targets.batches:
        message = "Each batch holds a single class, so the model learns to answer with the class that it saw last."
        advice = "Shuffle the data, as with shuffle=True in the DataLoader."
        evidence = f"{targets.unmixed_batches} of {targets.batches} batches that were looked at held one class."
        cause = Cause("suspect_input", "sorted", message, advice, line, Needs.NOTHING, evidence)
        yield cause._replace(is_usual_in_benchmarks=True)
    is_constant = targets.values.low == targets.values.high and targets.batches > 0
    has_a_rare_class = targets.highest is not None and targets.highest > targets.values.high
    # Contrastive and ranking losses put the right answer in one place on purpose. No layer has an output for each.
    is_a_classifier = term.follows_a_layer and not term.has_one_score
    if is_constant and not has_a_rare_class and is_a_classifier and study.is_evaluated and has_real_inputs(study):
        message = f"Every label is {targets.values.low:g}, so the loss falls and nothing is learnt."
        advice = "Check how the labels are made: argmax over the wrong axis and rounding to an integer both do this."
        evidence = f"{targets.values.samples:,} labels were looked at."
        yield Cause("suspect_input", "constant labels", message, advice, line, Needs.NOTHING, evidence)


def _inputs(study: Study, loader_line: str | None) -> Iterator[Cause]:
    inputs = study.inputs
    if inputs is None or not inputs.batches:
        return
    values = pooled(inputs.batches)
    line = loader_line or inputs.line
    given = f"The first layer, a {inputs.layer}, is given numbers from {values.low:.3g} to {values.high:.3g}."
    normalizes = study.structure is not None and study.structure.has_normalization
    needs = Needs.LOSS_AT_CHANCE if normalizes else Needs.POOR_LOSS
    if inputs.are_all_the_same:
        if study.is_evaluated:
            message = "Every sample has the same input."
            advice = "Check that the dataset uses its index, and that nothing rounds or overwrites the inputs."
            yield Cause("suspect_input", "inputs", message, advice, line, Needs.LOSS_AT_CHANCE, given)
    elif max(abs(values.mean), values.spread) > _LARGE:
        message = f"The inputs are not scaled: they have {_summary(values)}."
        advice = "Standardise each feature to a mean of 0 and a standard deviation of 1, or divide images by 255."
        yield Cause("suspect_input", "inputs", message, advice, line, needs, given)
    elif values.spread < _SMALL:
        message = f"The inputs hardly vary, as if they were scaled twice: they have {_summary(values)}."
        advice = "Scale them once, to a standard deviation of about 1. ToTensor() already divides by 255."
        yield Cause("suspect_input", "inputs", message, advice, line, needs, given)


def _targets(study: Study) -> Iterator[Cause]:
    term = study.main_term
    if not (study.targets and term and term.function in ("mse", "huber")):
        return
    values = study.targets.values
    if max(abs(values.mean), values.spread) > _LARGE or 0 < values.spread < _SMALL:
        message = f"The targets are not scaled: they have {_summary(values)}, and a new model's outputs are near 1."
        advice = "Standardise the targets for training, and undo that on the predictions."
        yield Cause("suspect_input", "targets", message, advice, term.line, Needs.LOSS_AT_CHANCE)


def unlike_evaluation(study: Study) -> Cause | None:
    """Find evaluation inputs that are on another scale than the training's.

    Inputs that vary less may just be a corner of the training's, so they count only if they are plain pixels.
    """
    evaluation = study.evaluation
    inputs = study.inputs
    if not (study.is_supervised and evaluation and evaluation.inputs):
        return None
    if not (inputs and inputs.batches):
        return None
    given = evaluation.inputs
    trained = pooled(inputs.batches)
    if not (given.spread and trained.spread) or study.steps < FEWEST_STEPS:
        return None
    widest = max(trained.spread, *(batch.spread for batch in inputs.batches))
    is_far_outside = max(given.spread, abs(given.mean - trained.mean)) > _UNLIKE * widest
    are_plain_pixels = inputs.are_images and given.low >= 0 and given.high <= 1
    is_centred = trained.low < 0 and trained.mean < trained.spread / 2
    trains_on_others = is_centred or trained.high > _LARGE
    if not (is_far_outside or (are_plain_pixels and trains_on_others)):
        return None
    message = f"The model is evaluated on inputs with {_summary(given)}, and trained on ones with {_summary(trained)}."
    advice = "Scale the evaluation's inputs exactly as the training's, with the training set's statistics."
    return Cause("suspect_input", "evaluation", message, advice, evaluation.line, Needs.NOTHING)
