"""What in the model or its updates keeps a loss from falling, the likeliest first."""

from collections.abc import Iterator, Sequence
from statistics import median

from fkat_audit._checks.causes import Cause, Needs
from fkat_audit._checks.curve import has_real_inputs
from fkat_audit._study_facts import Reading, Study
from fkat_audit._wording import counted, listed

_NEARLY_ALL = 0.9
_LARGE_UPDATE = 0.25
_SMALL_UPDATE = 1e-4
"""Both are shares of the weights. Healthy steps change them by about a thousandth."""
_FAR = 10
"""A factor that nothing healthy comes near."""
_SHRUNK = 0.3
_VANISHED = 1e-3
_SATURATED = 0.5
_HEAVY_DROPOUT = 0.85
_HEAVY_DECAY = 0.05


def reasons(study: Study) -> Iterator[Cause]:
    readings = [reading for reading in study.readings if _known(reading.updates)]
    yield from _structure(study)
    yield from _initialisation(study)
    if readings:
        yield from _never_reached(study, readings)
        yield from _decay(study, readings)
        yield from _large_updates(study, readings)
        yield from _blocked_gradients(study, readings[-1])
        yield from _vanishing_gradients(study, readings[-1])
        yield from _small_updates(study, readings)


def unexplained(study: Study) -> Cause:
    message = "Nothing in the model or its updates explains that."
    advice = (
        "Check that each input still has its own target after shuffling, splitting and reshaping. Then train on a "
        "single batch: a sound model soon brings that loss to 0."
    )
    return _reason(message, advice, study.main_term.line if study.main_term else None)


def _reason(
    message: str,
    advice: str,
    line: str | None,
    needs: Needs = Needs.LOSS_AT_CHANCE,
) -> Cause:
    return Cause(
        kind="not_learning",
        key="not learning",
        message=message,
        advice=advice,
        line=line,
        needs=needs,
        is_usual_in_benchmarks=True,
    )


def _known(figures: Sequence[float | None]) -> list[float]:
    return [figure for figure in figures if figure is not None]


def _rate(study: Study) -> str:
    highest = max((rate for _, rate in study.rates), default=None)
    if highest is None:
        return "the learning rate"
    return f"{study.optimizer}'s learning rate of {highest:.3g}"


def _structure(study: Study) -> Iterator[Cause]:
    structure = study.structure
    term = study.main_term
    if structure is None or term is None:
        return
    if structure.short_lived_line:
        message = "A layer is made anew in each forward pass, so it starts from random weights each time."
        advice = "Make it once, in the constructor and before the optimizer. LazyLinear finds its own input size."
        yield _reason(message, advice, structure.short_lived_line, Needs.POOR_LOSS)
    if structure.softmax_over_batch:
        message = f"A softmax inside the model runs over axis 0 of {structure.softmax_over_batch}, which is the batch."
        advice = "Set its dim to the axis that it is meant to weigh."
        yield _reason(message, advice, structure.line, Needs.POOR_LOSS)
    layer = structure.sequence_layer
    if layer and term.shape[:1] == layer.shape[:1] and layer.shape[1] not in (1, layer.shape[0]):
        message = (
            f"A {layer.name} takes the second axis of {layer.shape} for the batch, and the loss takes the first, so "
            "the layer runs across the samples and not along each sequence."
        )
        advice = "Make the layer with batch_first=True, or transpose its input."
        yield _reason(message, advice, layer.line, Needs.POOR_LOSS)
    if structure.is_linear and structure.linear_layers > 1:
        message = f"The model's {structure.linear_layers} layers have no nonlinearity between them, so they act as one."
        advice = "Put an activation such as ReLU between the layers, and check that its result is used."
        yield _reason(message, advice, structure.line, Needs.POOR_LOSS)
    if structure.dropout >= _HEAVY_DROPOUT:
        message = f"A dropout layer drops {structure.dropout:.0%} of its input."
        advice = "Its p is the share that is dropped, and not the share that is kept. Try 0.1 to 0.5."
        yield _reason(message, advice, structure.line, Needs.POOR_LOSS)


def _initialisation(study: Study) -> Iterator[Cause]:
    """Find first weights that are constant, too large or too small. One layer or branch may well begin at 0."""
    line = study.structure.line if study.structure else None
    dense = [layer for layer in study.layers if layer.is_dense]
    advice = "Remove the initialisation and keep torch's own, or use nn.init.kaiming_normal_."
    if len(dense) > 1 and all(layer.began_constant for layer in dense):
        message = "Each layer began with all its weights the same, so its units get the same gradient and stay alike."
        yield _reason(message, advice, line, Needs.POOR_LOSS)
    gains = _known([layer.gain for layer in dense])
    if len(gains) > 1 and median(gains) > _FAR / 2:
        message = f"The first weights were too large: a typical layer enlarged its input {median(gains):.3g} times."
        yield _reason(message, advice, line, Needs.POOR_LOSS)
    elif len(gains) > 1 and 0 < max(gains) < 1 / _FAR:
        message = f"The first weights were too small: no layer passed on more than {max(gains):.2g} of its input."
        yield _reason(message, advice, line)


def _never_reached(study: Study, readings: list[Reading]) -> Iterator[Cause]:
    """Find first layers that get no gradient. Later ones behind a layer that does may be experts that nobody chose."""
    names = []
    for index, layer in enumerate(study.layers):
        zeros = [reading.zeros[index] for reading in readings]
        if layer.is_dense and all(share == 1 for share in zeros):
            names.append(layer.name)
        elif layer.is_dense and _known(zeros):
            break
    if len(names) > 1:  # the sample of one may well miss the few inputs that are not zero
        message = f"Since the first step, every gradient is zero in {counted(len(names), 'layer')} ({listed(names)})."
        advice = "Look after them for what passes no gradient: round, sign, floor, clamp, or a product with zeros."
        line = study.structure.line if study.structure else None
        yield _reason(message, advice, line, Needs.POOR_LOSS)


def _decay(study: Study, readings: list[Reading]) -> Iterator[Cause]:
    """Find a weight decay that has shrunk the weights to a fraction of their size.

    A usual decay does that too in a long run, or where there is nothing to learn, so it needs stronger evidence.
    """
    pairs = zip(readings[0].weights, readings[-1].weights, strict=True)
    left = [last / first for first, last in pairs if first and last is not None]
    if not (study.weight_decay and left and median(left) < _SHRUNK):
        return
    message = f"A weight decay of {study.weight_decay:.3g} has shrunk the weights to {median(left):.1%} of their size."
    advice = "Lower weight_decay, to about 1e-4 for SGD and Adam or 0.01 for AdamW."
    if study.weight_decay >= (1 if study.optimizer == "AdamW" else _HEAVY_DECAY):
        yield _reason(message, advice, study.optimizer_line, Needs.POOR_LOSS)
    elif study.optimizer != "AdamW" and has_real_inputs(study):
        yield _reason(message, advice, study.optimizer_line)


def _dead_layers(study: Study, reading: Reading) -> list[str]:
    names = []
    for layer, zeros in zip(study.layers, reading.zeros, strict=True):
        if layer.is_dense and zeros is not None and zeros >= _NEARLY_ALL:
            names.append(layer.name)
    return names


def _blockage(study: Study, reading: Reading) -> str | None:
    """A clause that names dead layers or saturated activations, or None if there are neither."""
    dead = _dead_layers(study, reading)
    if dead:
        return f"Nearly all gradients are zero in {counted(len(dead), 'layer')} ({listed(dead)})"
    if study.structure and study.structure.saturated >= _SATURATED:
        return f"{study.structure.saturated:.0%} of a sigmoid's or tanh's outputs are saturated"
    return None


def _typical_update(reading: Reading, first: Reading) -> float:
    """The median size of the layers' updates, as a share of their weights.

    Weights that have shrunk count at their first size, as any update is large beside next to nothing.
    """
    shares = []
    for update, now, began in zip(reading.updates, reading.weights, first.weights, strict=True):
        if update is not None and now and began:
            shares.append(update * min(now / began, 1))
    return median(shares or [0.0])


def _large_updates(study: Study, readings: list[Reading]) -> Iterator[Cause]:
    largest = max(_typical_update(reading, readings[0]) for reading in readings)
    if largest < _LARGE_UPDATE:
        return
    size = f"one step changed the weights by {largest:.0%} of their size"
    blockage = _blockage(study, readings[-1])
    if blockage:
        message = f"{blockage}, after updates that were too large: {size}."
    else:
        message = f"The updates are too large: {size}."
    advice = f"Lower {_rate(study)}, to a tenth or a hundredth of that."
    # A small model bears large first steps, and its loss may just have reached the noise in its data.
    is_still_large = _typical_update(readings[-1], readings[0]) >= 1 / _FAR
    has_left_marks = blockage is not None or is_still_large
    needs = Needs.POOR_LOSS if has_left_marks and largest >= 1 else Needs.LOSS_AT_CHANCE
    yield _reason(message, advice, study.optimizer_line, needs)


def _blocked_gradients(study: Study, reading: Reading) -> Iterator[Cause]:
    line = study.structure.line if study.structure else None
    blockage = _blockage(study, reading)
    # Training on noise kills units in time, so there they must have been dead from the start.
    if blockage and (has_real_inputs(study) or _dead_layers(study, study.readings[0])):
        advice = (
            "Lower the learning rate, check the scale of the inputs and of the first weights, and try LeakyReLU or "
            "a normalisation layer. Rounding, a comparison and clamp pass no gradient either."
        )
        yield _reason(f"{blockage}.", advice, line)


def _vanishing_gradients(study: Study, latest: Reading) -> Iterator[Cause]:
    first = next((reading for reading in study.readings if _known(reading.gradients)), latest)
    pairs = zip(study.layers, first.gradients, strict=True)
    norms = [(layer.name, norm) for layer, norm in pairs if layer.is_dense and norm]
    if len(norms) < 3:
        return
    first_name, first_norm = norms[0]
    last_name, last_norm = norms[-1]
    if first_norm < _VANISHED * last_norm:
        message = (
            f"The gradients vanish on their way back: that of {first_name} is "
            f"{first_norm / last_norm:.1g} times that of {last_name}."
        )
        advice = "Use ReLU in place of sigmoids, fewer layers, or normalisation layers and skip connections."
        yield _reason(message, advice, study.structure.line if study.structure else None)


def _small_updates(study: Study, readings: list[Reading]) -> Iterator[Cause]:
    largest = max(max(_known(reading.updates)) for reading in readings)
    if 0 < largest < _SMALL_UPDATE:
        message = f"The updates are too small: no step changed a layer by more than {largest:.1g} of its size."
        advice = f"Raise {_rate(study)} until that is about 0.001, and check any clipping and scaling of the loss."
        yield _reason(message, advice, study.optimizer_line)
