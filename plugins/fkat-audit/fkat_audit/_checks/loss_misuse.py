"""A loss function that is given what it does not expect."""

import math
from collections.abc import Iterator

from fkat_audit._checks.causes import Cause, Needs
from fkat_audit._study_facts import Activation, LossTerm, Study, Values

_NAMES = {
    "nll": "The negative log-likelihood",
    "soft_nll": "Cross-entropy",
    "ctc": "The CTC loss",
    "bce": "Binary cross-entropy",
    "bce_with_logits": "Binary cross-entropy with logits",
    "kl_div": "The KL divergence",
    "mse": "The squared error",
    "l1": "The absolute error",
    "huber": "The Huber loss",
}
_TAKE_LOGARITHMS = ("nll", "soft_nll", "ctc", "kl_div")
_REGRESSIONS = ("mse", "l1", "huber")
_PROBABILITIES = ("softmax", "sigmoid")
_RANGES = {
    "sigmoid": (0, 1),
    "softmax": (0, 1),
    "tanh": (-1, 1),
    "relu": (0, math.inf),
    "log_softmax": (-math.inf, 0),
}
_OVERSHOOT = 0.25
"""How far targets may lie outside their range, as resizing leaves them a little outside it."""


def misuses(study: Study) -> Iterator[Cause]:
    """Yield the first misuse found for each loss function, as any others follow from that one."""
    for term in study.terms:
        targets = study.targets.values if study.targets and term is study.main_term else None
        cause = (
            _one_class(term)
            or _wrong_axis(term)
            or _activated_twice(term)
            or _not_logarithms(term)
            or _swapped(term)
            or _broadcast(term)
            or (_out_of_reach(term, targets) if targets else None)
            or (_no_distribution(term, targets) if targets else None)
            or _clipped_logits(term)
        )
        if cause:
            yield cause


def _misuse(
    term: LossTerm,
    message: str,
    advice: str,
    line: str | None,
    needs: Needs = Needs.NOTHING,
) -> Cause:
    evidence = "The loss is computed"
    if term.line:
        evidence += f" at {term.line}"
    if term.activations:
        in_order = reversed(term.activations)
        chain = [f"{activation.function} over {activation.shape}" for activation in in_order]
        evidence += f", after {' and then '.join(chain)}"
    key = f"loss at {term.line}"
    return Cause("loss_misuse", key, message, advice, line or term.line, needs, f"{evidence}.")


def _before_logits(term: LossTerm) -> list[Activation]:
    """What was applied to the numbers that the loss takes for logits."""
    if term.function == "bce_with_logits":
        return list(term.activations)
    if term.function in _REGRESSIONS or not term.activations:
        return []
    last, *earlier = term.activations
    expected = "sigmoid" if term.function == "bce" else "log_softmax"
    return earlier if last.function == expected else []


def _one_class(term: LossTerm) -> Cause | None:
    for activation in term.activations:
        if activation.axis is None or not activation.shape:
            continue
        if activation.shape[activation.axis] == 1:
            message = (
                f"A {activation.function} runs over axis {activation.axis} of {activation.shape}, which has one "
                "element, so the output is a constant and no gradient comes back."
            )
            advice = (
                "For one output and two classes, use BCEWithLogitsLoss with no softmax. Otherwise give the last "
                "layer an output for each class, and take the softmax over that axis."
            )
            return _misuse(term, message, advice, activation.line)
    return None


def _wrong_axis(term: LossTerm) -> Cause | None:
    is_rearranged = False
    for activation in term.activations:
        is_rearranged |= activation.is_rearranged
        if activation.axis is None or len(activation.shape) < 2 or len(term.shape) < 2:
            continue
        has_class_axis = term.function in ("nll", "ctc")
        class_axis = 1 if term.function == "nll" else len(term.shape) - 1
        if is_rearranged:
            classes = term.shape[class_axis]
            runs_over_classes = activation.shape[activation.axis] == classes
            is_wrong = has_class_axis and classes in activation.shape and not runs_over_classes
        elif has_class_axis:
            is_wrong = activation.axis != class_axis
        else:
            is_wrong = activation.axis == 0
        if is_wrong:
            message = (
                f"A {activation.function} runs over axis {activation.axis} of {activation.shape}, and not over the "
                "classes, so it weighs samples or positions against each other."
            )
            advice = "Set its dim to the axis of the classes, which is usually the last."
            needs = Needs.NOTHING if has_class_axis else Needs.POOR_LOSS
            return _misuse(term, message, advice, activation.line, needs)
    return None


def _activated_twice(term: LossTerm) -> Cause | None:
    activations = _before_logits(term)
    before = [activation for activation in activations if activation.function != "log_softmax"]
    if not before or before[0].function not in _PROBABILITIES:
        return None
    is_binary = term.function.startswith("bce")
    name = "Binary cross-entropy" if is_binary else "Cross-entropy"
    own = "sigmoid" if is_binary else "softmax"
    message = (
        f"{name} is given probabilities where it expects logits: the output goes through a {before[0].function}, "
        f"and then through a {own} again."
    )
    advice = (
        f"Remove this {before[0].function} from what the loss gets, and apply it only where you need probabilities. "
        "As it is, the loss cannot come near 0, and its gradients are weak."
    )
    return _misuse(term, message, advice, before[0].line)


def _not_logarithms(term: LossTerm) -> Cause | None:
    if term.function not in _TAKE_LOGARITHMS or not (term.is_minimized or term.function == "ctc"):
        return None
    last = term.activations[0] if term.activations else None
    is_wrong = last.function != "log_softmax" if last else term.follows_a_layer
    if not is_wrong:
        return None
    given = f"the output of a {last.function}" if last else "a layer's raw output"
    message = f"{_NAMES[term.function]} is given {given} where it expects log-probabilities."
    advice = "End the model with log_softmax over the classes"
    advice += f", in place of this {last.function}." if last else "."
    if term.function == "nll":
        advice += " Or give the raw output to cross_entropy, which does that itself."
    return _misuse(term, message, advice, last.line if last else None)


def _swapped(term: LossTerm) -> Cause | None:
    if not (term.is_swapped and term.function.startswith("bce")):
        return None
    message = f"{_NAMES[term.function]} is given the target first and the model's output second."
    return _misuse(term, message, "Swap the two arguments.", None)


def _broadcast(term: LossTerm) -> Cause | None:
    if term.function not in _REGRESSIONS or not term.output_shape:
        return None
    outputs = math.prod(term.output_shape)
    compared = math.prod(term.shape)
    is_output_repeated = outputs < compared
    if not (is_output_repeated or term.is_target_repeated):
        return None
    batch = term.output_shape[0]
    is_square = term.shape[:2] == [batch, batch] and compared == batch * outputs
    has_a_row_for_each_sample = term.follows_a_layer or term.is_target_repeated  # unlike a bare parameter
    is_each_with_each = is_output_repeated and is_square and has_a_row_for_each_sample
    message = f"{_NAMES[term.function]} broadcasts an output of {term.output_shape} and its target to {term.shape}"
    advice = "Give both the same shape, as with output.squeeze(-1) or target.view_as(output)."
    if is_each_with_each and term.is_minimized:
        message += ", so each output is compared with every target in the batch, and the model learns their mean."
        return _misuse(term, message, advice, None)
    return _misuse(term, f"{message}, as their shapes differ.", advice, None, Needs.POOR_LOSS)


def _out_of_reach(term: LossTerm, targets: Values) -> Cause | None:
    span = f"The targets run from {targets.low:.3g} to {targets.high:.3g}"
    if term.function.startswith("bce"):
        if targets.low >= -_OVERSHOOT and targets.high <= 1 + _OVERSHOOT:
            return None
        message = f"{span}, and binary cross-entropy expects them between 0 and 1."
        advice = "Map the labels to 0 and 1, divide a mask by 255, or use a loss for regression."
        return _misuse(term, message, advice, None)
    if term.function not in _REGRESSIONS or not term.activations:
        return None
    last = term.activations[0]
    low, high = _RANGES[last.function]
    is_mostly_inside = low <= targets.mean - targets.spread and targets.mean + targets.spread <= high
    is_nearly_inside = low - _OVERSHOOT <= targets.low and targets.high <= high + _OVERSHOOT
    if is_mostly_inside or is_nearly_inside:
        return None
    message = f"{span}, and the {last.function} at the model's end cannot reach them."
    advice = f"Remove this {last.function}, or scale the targets into its range."
    return _misuse(term, message, advice, last.line, Needs.POOR_LOSS)


def _no_distribution(term: LossTerm, targets: Values) -> Cause | None:
    """Find targets that add up to well over 1, where cross-entropy takes them for probabilities of the classes."""
    if term.function != "soft_nll" or not term.shape:
        return None
    total = targets.mean * term.shape[-1]
    if total < 1 + 2 * _OVERSHOOT:
        return None
    if len(term.shape) == 1:
        message = f"Cross-entropy is given one output for each of {term.shape[0]} samples, and takes them for classes."
        advice = "For two classes use BCEWithLogitsLoss, or give the model two outputs and the loss integer labels."
        return _misuse(term, message, advice, None)
    message = f"Cross-entropy expects each sample's targets to add up to 1, and they add up to {total:.3g}."
    advice = "For several labels at once, use BCEWithLogitsLoss."
    return _misuse(term, message, advice, None, Needs.POOR_LOSS)


def _clipped_logits(term: LossTerm) -> Cause | None:
    before = term.activations if term.function in _REGRESSIONS else _before_logits(term)
    if not before or before[0].function not in ("relu", "tanh"):
        return None
    function = before[0].function
    advice = f"Remove this {function}, so that the last layer's output goes to the loss as it is."
    if term.function not in _REGRESSIONS:
        message = f"The logits go through a {function}, which keeps them from telling the classes apart."
        return _misuse(term, message, advice, before[0].line, Needs.POOR_LOSS)
    if function == "relu":
        message = "The output goes through a relu, which passes no gradient back once it is 0."
        return _misuse(term, message, advice, before[0].line, Needs.LOSS_AT_CHANCE)
    return None
