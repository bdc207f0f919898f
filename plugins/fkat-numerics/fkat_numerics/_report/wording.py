"""The findings' texts."""

import math
import os
from collections.abc import Iterator, Sequence

import attrs

from fkat_core import Finding
from fkat_numerics._curve.verdict import learning_rate
from fkat_numerics._records import Batch, Climb, Incident, Origin, Reading, Values

_MAX_NAMED = 3
_DIVERGED = 1e6  # no weight of a healthy model is as large
_CURES = (
    (("sqrt", "rsqrt", "pow", "norm"), "Keep its input above zero, as with an epsilon or clamp(min=...)"),
    (("std", "var"), "Give it at least two values, as with drop_last=True, and take (var + epsilon).sqrt() for std"),
    (("log", "log2", "log10", "log1p", "xlogy"), "Keep its input above zero, or use a fused form such as log_softmax"),
    (("div", "reciprocal", "addcdiv"), "Keep the divisor away from zero, with an epsilon that its type can hold"),
    (("exp", "exp2", "expm1", "cosh", "sinh"), "Bound its input, or use logsumexp or softplus"),
    (("acos", "asin", "atanh", "acosh", "logit"), "Clamp its input to a little inside its domain"),
    (("mean", "nll_loss", "nll_loss2d"), "If it has nothing to average, skip the batch or divide a sum by at least 1"),
    (("ctc_loss",), "Drop the samples whose target is too long for their input, or pass zero_infinity=True"),
)


def fault_finding(incident: Incident, rank: int, ranks: Sequence[int] | None, rerun: str) -> Finding:
    """The finding for a non-finite loss or gradient. `ranks` are those on which it began, or None in a job of one."""
    reading = incident.reading
    first = incident.first
    is_unknown = ranks is not None and first == "gradients" and reading.is_sharded
    is_shared = ranks is not None and (len(ranks) > 1 or is_unknown)
    on = "" if ranks is None or is_unknown else f" on {_name_ranks(ranks)}"
    batch = reading.batch if reading.batch and not incident.weights_first else Batch()
    sentences = [_opening(incident, on), _oddities(incident), *batch.shapes, _aftermath(incident)]
    if reading.dormant and first != "batch":
        frozen = _modules(reading.dormant)
        sentences.append(f"The frozen weights of {frozen} were {_kinds(reading.dormant)} before.")
    if is_unknown:
        sentences.append("Sharding hides the rank on which it began.")
    if incident.began < 1:
        advice = "Check how the weights are initialised or loaded."
    else:
        advice = f"To find the operation and its line, repeat the run with the same seed:\n{rerun}"
    kind = "non_finite_loss" if reading.has_bad_loss else "non_finite_gradient"
    return Finding(
        kind,
        " ".join(filter(None, sentences)),
        None if is_shared else rank,
        reading.step,
        advice=advice,
        evidence=tuple(_evidence(incident)),
        key=f"numerics: {incident.key}",
        samples=() if is_unknown else batch.samples,
        **(batch.line._asdict() if batch.line and first == "batch" else {}),
    )


def operation_finding(origin: Origin | None, step: int, rank: int, has_peers: bool) -> Finding | None:
    if origin is None or not origin.is_at_fault:
        return None
    user = origin.site.user
    library = origin.site.library
    subject = _subject(origin)
    if library and library.function != origin.operation:
        subject += f", in {library.function}() at {os.path.basename(library.file)}:{library.line},"
    deed, advice = _deed_and_advice(origin)
    on = f" on rank {rank}" if has_peers else ""
    message = f"At step {step}{on}, {subject} {deed}."
    if origin.inputs and not origin.is_derivative:
        message += f" It got {'; '.join(origin.inputs)}."
    if origin.is_derivative and not (user or library):
        advice += " Its forward pass ran before the window: for the line, begin the window a step earlier."
    return Finding(
        "non_finite_operation",
        message,
        rank,
        step,
        location=user.location if user else None,
        function=user.function if user else None,
        source=user.source if user else None,
        phase=origin.phase,
        advice=advice,
        evidence=tuple(f"It got {description}" for description in origin.inputs),
    )


def _deed_and_advice(origin: Origin) -> tuple[str, str]:
    """What the operation did, as the rest of a sentence, and what to do about it."""
    value = _word(origin.value)
    if origin.mask:
        return (
            f"made NaN of the {_word(origin.mask.value)} {_source_of_mask(origin.mask)}",
            "Leave something unmasked in every row, or mask with a large finite number, as -inf * 0 is NaN too.",
        )
    if origin.how == "given":
        return (
            f"was given {value} that no operation of the step had made, as from the batch",
            "Clean the data, or replace such values before any arithmetic. Masking the result is too late.",
        )
    if origin.how == "uninitialised":
        return (
            f"returned uninitialised memory that held {value}",
            "Fill it before it is read, or use zeros.",
        )
    if origin.how == "constant":
        return (
            f"was asked for {value}, which nothing masked out later",
            "Use a finite number there.",
        )
    return f"made {value} from finite inputs", _cure(origin)


def _source_of_mask(mask: Origin) -> str:
    if mask.how != "constant":
        return "in its input"
    at = f" at {mask.site.user.location}" if mask.site.user else ""
    return f"that {_subject(mask)} put in{at}"


def with_its_effects(operation: Finding, fault: Finding) -> Finding:
    """One finding that names the operation, and says what came of it."""
    message = f"{operation.message} {fault.message}"
    evidence = operation.evidence + fault.evidence
    samples = fault.samples if fault.step == operation.step else ()
    return attrs.evolve(
        operation,
        message=message,
        evidence=evidence,
        key=fault.key,
        samples=samples,
    )


def after_a_climb(finding: Finding, climb: Climb) -> Finding:
    """Add the earlier growth to a finding. The failed operation was then only the first to meet too large numbers."""
    before = (
        f"Before that, the loss had risen from {climb.lowest_loss:.3g} to {climb.loss:.3g}, and the largest "
        f"weight from {climb.first_weight:.2g} to {climb.largest_weight:.2g}"
        f"{learning_rate(climb.first_rate, climb.rate)}."
    )
    advice = (
        "That looks like a divergence, so first lower the learning rate, or the peak of its schedule, tenfold. If it "
        f"comes back: {finding.advice}"
    )
    return attrs.evolve(finding, message=f"{finding.message} {before}", advice=advice)


def lost_weights(reading: Reading) -> str:
    doubt = "" if reading.is_complete else ", if not earlier"
    return f"the weights of {_modules(reading.weights)} were non-finite {_since(reading)}{doubt}."


def _opening(incident: Incident, on: str) -> str:
    reading = incident.reading
    loss = _word(abs(reading.loss or 0))
    if incident.weights_first:
        then = "gradients were non-finite" if reading.gradients else f"loss was {loss}"
        return f"{_weights_came_first(incident.weights_first, on)} The {then} at step {reading.step}."
    if not reading.gradients:
        finite = ", with finite gradients" if reading.gradients_read else ""
        return f"The loss is {loss} at step {reading.step}{on}{finite}."
    gradients = f"Gradients are {_kinds(reading.gradients)} at step {reading.step}{on}"
    modules = _modules(reading.gradients, reading.gradients_read)
    if incident.first == "batch":
        then = "the gradients, with a finite loss"
        if reading.has_bad_loss:
            then = f"the loss, which was {loss}"
        return f"{gradients}, in {modules}. The batch came first, then {then}."
    if reading.has_bad_loss:
        grown = ""
        if reading.largest_weight > _DIVERGED:
            grown = f", as the weights had grown to {reading.largest_weight:.2g}"
        return f"{gradients}, in {modules}. The loss came first, and was {loss}{grown}."
    if reading.loss is None:
        return f"{gradients}, in {modules}."
    return f"{gradients} with a finite loss, in {modules}. It began in the backward pass."


def _weights_came_first(lost: Reading, on: str) -> str:
    if lost.weights_after < 1:
        cause = ""
    elif not lost.is_complete:
        cause = ", if not earlier"
    elif lost.is_late:
        cause = ""
    else:
        cause = ", from a finite loss and gradients"
    return (
        f"The weights came first{on}: those of {_modules(lost.weights)} "
        f"were {_kinds(lost.weights)} {_since(lost)}{cause}."
    )


def _oddities(incident: Incident) -> str:
    texts = [oddity.text for oddity in incident.reading.oddities[:2]]
    if not texts or incident.weights_first:
        return ""
    return f"Odd in that batch: {'; '.join(texts)}."


def _aftermath(incident: Incident) -> str:
    after = incident.aftermath
    again = ""
    if incident.count > 1:
        again = f"It happened in {incident.count:,} steps, up to step {incident.last_step}."
    if incident.weights_first or after is None or not after.weights_read:
        return again
    if incident.skipped:
        return f"No loss scale helped: {incident.skipped:,} updates in a row were skipped, so the weights stand still."
    if after.weights:
        return "The weights did not survive the update."
    spoilt = ""
    if after.statistics:
        spoilt = f", but the running statistics of {_modules(after.statistics)} did not"
    weights = "The weights" if after.is_complete else "The weights that were read"
    return f"{weights} survived{spoilt}. {again}".strip()


def _evidence(incident: Incident) -> Iterator[str]:
    reading = incident.reading
    lost = incident.weights_first or incident.aftermath
    if reading.loss is not None:
        yield f"The loss is {reading.loss:.4g}"
    if reading.gradients:
        names = _listed(list(reading.gradients), 20)
        yield f"{len(reading.gradients)} of {reading.gradients_read} gradients: {names}"
    if lost and lost.weights:
        yield f"Non-finite weights {_since(lost)}: {_listed(list(lost.weights), 20)}"
    if not reading.is_complete:
        yield "Not every parameter is read in every batch, so a fault in the others alone may be older"
    yield from (f"In the batch, {oddity.text}" for oddity in reading.oddities[:10])


def _since(reading: Reading) -> str:
    if reading.weights_after < 1:
        return "before the first update"
    return f"after the update of step {reading.weights_after}"


def _modules(values: Values, out_of: int = 0) -> str:
    """Name the modules that these tensors belong to, or only the first and last of many.

    A bad gradient spreads towards the input, so the last module is the nearest to where it began.
    """
    modules = list(dict.fromkeys(name.rpartition(".")[0] or name for name in values))
    if len(modules) > _MAX_NAMED:
        span = f"{len(modules)} modules from {modules[0]} to {modules[-1]}"
        return f"all {span}" if len(values) == out_of else span
    listed = _listed(modules, _MAX_NAMED)
    if any("." not in name for name in values):  # a parameter that is in no module
        return listed
    return f"modules {listed}" if len(modules) > 1 else f"module {listed}"


def _listed(names: Sequence[str], limit: int) -> str:
    if len(names) > limit:
        return f"{', '.join(names[:limit])} and {len(names) - limit:,} more"
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _name_ranks(ranks: Sequence[int]) -> str:
    noun = "ranks" if len(ranks) > 1 else "rank"
    return f"{noun} {_listed([str(rank) for rank in ranks], 4)}"


def _word(value: float) -> str:
    if math.isnan(value):
        return "NaN"
    return "inf" if value > 0 else "-inf"


def _kinds(values: Values) -> str:
    return "NaN" if any(map(math.isnan, values.values())) else "infinite"


def _subject(origin: Origin) -> str:
    return f"the backward of {origin.operation}" if origin.is_derivative else origin.operation


def _cure(origin: Origin) -> str:
    is_infinite_result = math.isinf(origin.value) and not origin.is_derivative
    has_overflowed = is_infinite_result and origin.operation in ("pow", "norm")
    for operations, cure in _CURES:
        if origin.operation in operations and not has_overflowed:
            return f"{cure}."
    if math.isinf(origin.value):
        return "It overflowed. Scale its inputs down, compute it in a wider type, or lower the learning rate."
    return "Keep its inputs within the range for which it is defined. If they are huge, lower the learning rate."
