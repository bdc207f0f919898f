"""Parameters that do not learn. One whose weights have ever changed is trusted, whatever changed them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import attrs

from fkat_audit._checks.causes import Needs, is_shown
from fkat_audit._checks.curve import Curve
from fkat_audit._facts import OptimizerFacts, ParameterFacts, ParameterTable
from fkat_audit._wording import counted, listed
from fkat_core import Finding

_FEWEST_BATCHES = 10
_STRAY_PATIENCE = 20
_PATIENCE = 256
"""Steps to wait before reporting. A warm-up, or a network whose turn has not come, looks like a fault for a while."""
_LONGEST_STEP = 16
"""So many batches count as a step, for a job in which no update ever comes."""
_WELL_SAMPLED = 1024
"""The largest tensor whose sample is trusted. That of a larger embedding may miss all the rows that are in use."""

Parameters = list[ParameterFacts]


class Verdict(NamedTuple):
    """What the parameters show so far."""

    finding: Finding | None
    has_doubts: bool
    """Something looks wrong that time may cure, so the next audit should come soon."""
    waits_for_a_symptom: bool = False


@attrs.frozen
class _Suspicion:
    """A way in which some parameters seem not to learn. It becomes a finding if it lasts."""

    key: str
    message: str
    advice: str
    parameters: Parameters
    line: str | None
    since: Sequence[int]
    """The step and the batch from which it has been so."""
    patience: int | None = _PATIENCE
    """In steps. With None, only the end of training confirms it."""
    fewest_batches: int = _FEWEST_BATCHES
    needs: Needs = Needs.NOTHING
    """What may be a choice is reported only if the loss suffers."""


def judge_parameters(table: ParameterTable, is_complete: bool, curve: Curve | None = None) -> Verdict:
    """Judge whether parameters fail to learn. It gives one finding at most, as a cause shows in several ways."""
    has_doubts = False
    waits_for_a_symptom = False
    for suspicion in _suspicions(table):
        if suspicion.needs is not Needs.NOTHING:
            waits_for_a_symptom = True
            if not is_shown(suspicion.needs, curve):
                continue
        first_step, first_batch = suspicion.since
        batches = table.batch - first_batch
        waited = max(table.step - first_step, batches // _LONGEST_STEP)
        is_overdue = suspicion.patience is not None and waited >= suspicion.patience
        if is_overdue or (is_complete and batches >= suspicion.fewest_batches):
            finding = _finding(suspicion, table)
            return Verdict(finding, has_doubts=False, waits_for_a_symptom=waits_for_a_symptom)
        has_doubts = True
    return Verdict(None, has_doubts, waits_for_a_symptom)


def _finding(suspicion: _Suspicion, table: ParameterTable) -> Finding:
    first_step, first_batch = suspicion.since
    weights = sum(parameter.size for parameter in suspicion.parameters)
    return Finding(
        "untrained_parameters",
        suspicion.message,
        step=first_step,
        location=suspicion.line,
        advice=suspicion.advice,
        evidence=[
            f"They are {_names(suspicion.parameters, 20)}, with {weights:,} weights on this rank.",
            f"Samples of them were compared over {table.batch - first_batch:,} batches, up to step {table.step:,}.",
        ],
        key=suspicion.key,
    )


def _suspicions(table: ParameterTable) -> Iterator[_Suspicion]:
    everything = table.parameters
    by_optimizer: dict[int, Parameters] = defaultdict(list)
    for parameter in everything:
        if parameter.optimizer is not None:
            by_optimizer[parameter.optimizer].append(parameter)
    trained = [(table.optimizers[index], members) for index, members in by_optimizer.items()]
    strays = _strays(everything) if trained else []
    if strays:
        is_stale = any(map(_is_stale, by_optimizer.values()))
        needs = Needs.NOTHING if is_stale else _symptom_for(strays, everything)
        if needs is not None:
            yield attrs.evolve(_in_no_optimizer(strays, trained), needs=needs)
    anything_learns = any(parameter.has_changed for parameter in everything)
    nothing_learns = table.is_whole and not anything_learns
    for optimizer, members in trained:
        found = (
            _rate_is_zero(optimizer, members)
            or _graph_is_cut(optimizer, members)
            or _lost_in_rounding(optimizer, members)
            or _never_steps(optimizer, members)
            or (_no_gradients(optimizer, members, everything) if nothing_learns else None)
        )
        if found is None:
            continue
        if anything_learns and not any(member.has_changed for member in members):
            found = attrs.evolve(found, patience=None)  # this optimizer's turn may come at any time
        yield found


def _names(parameters: Parameters, limit: int = 4) -> str:
    return listed([parameter.name for parameter in parameters], limit)


def _since(parameters: Parameters) -> Sequence[int]:
    return max(tuple(parameter.since) for parameter in parameters)


def _trained(everything: Parameters) -> Parameters:
    optimized = [parameter for parameter in everything if parameter.had_optimizer]
    return [parameter for parameter in optimized if parameter.had_gradient]


def _strays(everything: Parameters) -> Parameters:
    """The parameters that get gradients, are in no optimizer and never change."""
    trained = _trained(everything)
    left_out = [parameter for parameter in everything if not parameter.had_optimizer]
    strays = [parameter for parameter in left_out if parameter.fed and not parameter.has_changed]
    # A part that is kept in eval mode is frozen on purpose.
    if not all(parameter.in_eval for parameter in trained):
        strays = [stray for stray in strays if not stray.in_eval]
    # So is a separate copy of a network that is trained: a teacher or a target.
    copies = _copies_of_trained_models(everything, trained)
    strays = [stray for stray in strays if stray.root not in copies]
    # With master weights, the optimizer has copies in full precision, which are in no module.
    if any(parameter.root is None and parameter.size > 1 for parameter in trained):
        strays = [stray for stray in strays if not stray.half_dtype]
    return strays


def _copies_of_trained_models(everything: Parameters, trained: Parameters) -> set[int | None]:
    """The roots of the untrained models whose parameters have the same sizes as a trained one's."""
    sizes: dict[int | None, list[int]] = defaultdict(list)
    for parameter in everything:
        sizes[parameter.root].append(parameter.size)
    trained_roots = {parameter.root for parameter in trained}
    trained_sizes = [sizes[root] for root in trained_roots]
    return {root for root in sizes if root not in trained_roots and sizes[root] in trained_sizes}


def _symptom_for(strays: Parameters, everything: Parameters) -> Needs | None:
    """What the loss must show before parameters in no optimizer are reported, or None if they never are.

    Leaving layers out of the optimizer is also a way to freeze them, and None says that it surely is that.
    """
    trained = _trained(everything)
    if any(stray.is_in_container or stray.joined_late for stray in strays):
        return Needs.NOTHING
    if any(parameter.is_held_twice for parameter in trained):  # one optimizer may have got the other's network
        return Needs.NOTHING
    is_loaded = all(stray.is_loaded for stray in strays)
    below = {stray.position for stray in strays if stray.position is not None}
    above = {parameter.position for parameter in trained if parameter.position is not None}
    is_a_backbone = bool(below and above) and max(below) < min(above)
    if not is_a_backbone:
        return Needs.LOSS_AT_CHANCE if is_loaded else Needs.NOTHING
    are_new = [stray.is_as_initialised for stray in strays if stray.is_as_initialised is not None]
    if is_loaded or not are_new or not all(are_new):
        return None
    # One layer on random features, or a random projection before a network, is a baseline.
    return Needs.NOTHING if len(are_new) > 1 and len(above) > 1 else Needs.POOR_LOSS


def _is_stale(members: Parameters) -> bool:
    """Whether an optimizer holds parameters that the model has lost."""
    has_lost_some = any(member.is_starved and member.root is None for member in members)
    return has_lost_some or all(member.is_starved for member in members)


def _in_no_optimizer(
    strays: Parameters,
    trained: list[tuple[OptimizerFacts, Parameters]],
) -> _Suspicion:
    roots = {stray.root for stray in strays}

    def blame(candidate: tuple[OptimizerFacts, Parameters]) -> tuple[bool, bool]:
        _, members = candidate
        trains_the_same_model = any(member.root in roots for member in members)
        return _is_stale(members), trains_the_same_model

    optimizer, members = max(trained, key=blame)
    subject = counted(len(strays), "parameter", "gets gradients and is", "get gradients and are")
    if _is_stale(members):
        advice = (
            f"This {optimizer.name} holds parameters that the model no longer uses. Make it after the model is "
            "complete: after any layer is replaced, and after the model is copied, resized or sharded."
        )
    else:
        advice = (
            f"Pass them to this {optimizer.name}. A layer in a plain list or dict needs nn.ModuleList or "
            "nn.ModuleDict, and one that is added or unfrozen later needs add_param_group. If they are meant to be "
            "frozen, call requires_grad_(False) on them."
        )
    return _Suspicion(
        key="no optimizer",
        message=f"{subject} in no optimizer: {_names(strays)}.",
        advice=advice,
        parameters=strays,
        line=optimizer.line,
        since=_since(strays),
        patience=_STRAY_PATIENCE,
        fewest_batches=4,
    )


def _rate_is_zero(optimizer: OptimizerFacts, members: Parameters) -> _Suspicion | None:
    """Suspect an optimizer whose learning rate stays at 0 for all its parameters.

    A rate of 0 for one group among others freezes it. For all, if it is asked for, it is a way to measure speed.
    """
    idle = [tuple(member.idle_since) for member in members if member.idle_since]
    if optimizer.is_set_to_zero or len(idle) < len(members):
        return None
    if not any(member.had_gradient for member in members):
        return None
    step, batch = max(idle)
    doubt = ", if not earlier" if step > 1 else ""  # only some steps are looked at
    message = (
        f"The learning rate of {optimizer.name} is 0 from step {step:,} on{doubt}, so it does not change its "
        f"{counted(len(members), 'parameter')}."
    )
    if any(member.has_changed for member in members):
        advice = (
            "Give the scheduler the real number of steps, and call scheduler.step() as often as it expects: once for "
            "each update, or once for each epoch."
        )
    else:
        advice = (
            "Set a learning rate above 0. A warm-up starts at 0 and stays there until scheduler.step() is called, so "
            "call that after each optimizer.step()."
        )
    return _Suspicion(
        key="learning rate",
        message=message,
        advice=advice,
        parameters=members,
        line=optimizer.line,
        since=(step, batch),
        fewest_batches=max(_FEWEST_BATCHES, batch // 4),  # a schedule may well end with a few steps at 0
    )


def _graph_is_cut(optimizer: OptimizerFacts, members: Parameters) -> _Suspicion | None:
    cut = [member for member in members if member.is_cut_off and member.is_starved]
    if not cut:
        return None
    subject = counted(len(cut), "parameter", "is", "are")
    message = f"The graph is cut: {subject} used in the forward pass, and no gradient comes back to {_names(cut)}."
    advice = (
        "The input of the layer that follows them is in no graph. Remove the .detach(), .data, .numpy() or "
        "torch.tensor() before it, or the no_grad around an earlier layer. If they are meant to be frozen, call "
        "requires_grad_(False) on them."
    )
    needs = Needs.LOSS_AT_CHANCE if all(member.is_loaded for member in cut) else Needs.NOTHING
    line = cut[0].cut_line or optimizer.line
    return _Suspicion("cut", message, advice, cut, line, _since(cut), needs=needs)


def _lost_in_rounding(optimizer: OptimizerFacts, members: Parameters) -> _Suspicion | None:
    should_move = [member for member in members if member.pushed and member.had_rate]
    halves = [member for member in should_move if member.half_dtype]
    # An optimizer that never steps is another matter, and a learning rate that still rises may yet be enough.
    is_stepped = any(half.has_changed or half.was_written for half in halves)
    if not is_stepped or any(half.rate_rises for half in halves):
        return None
    lost = sum(half.size * half.unmoved / half.pushed for half in halves)
    share = lost / sum(half.size for half in halves)
    if share <= 0.5:
        return None
    message = (
        f"{share:.0%} of the {halves[0].half_dtype} weights that get gradients never change: at this learning "
        "rate, their updates are lost in rounding."
    )
    advice = "Keep the weights in float32, and compute in half precision with torch.autocast or bf16-mixed."
    return _Suspicion("half precision", message, advice, halves, optimizer.line, _since(halves))


def _never_steps(optimizer: OptimizerFacts, members: Parameters) -> _Suspicion | None:
    is_pushed = any(member.pushed and member.fed and member.had_rate for member in members)
    if not is_pushed or any(member.has_changed or member.rate_rises for member in members):
        return None
    message = f"{optimizer.name} never changes its {counted(len(members), 'parameter')}, although there are gradients."
    advice = "Call this optimizer's step() after backward(). If it is called, check the learning rate."
    return _Suspicion("no update", message, advice, members, optimizer.line, _since(members))


def _no_gradients(
    optimizer: OptimizerFacts,
    members: Parameters,
    everything: Parameters,
) -> _Suspicion | None:
    # The samples of a small tensor would show a gradient that is not 0. Otherwise any gradient at all counts.
    if any(member.size <= _WELL_SAMPLED and member.has_readable_gradient for member in members):
        has_gradients = any(parameter.had_signal for parameter in everything)
    else:
        has_gradients = any(parameter.had_gradient or parameter.was_written for parameter in everything)
    if has_gradients:
        return None
    message = (
        f"{optimizer.name} has no gradient for any of its {counted(len(members), 'parameter')} when it steps, so "
        "nothing is learnt."
    )
    advice = (
        "Call zero_grad() before backward(), and not between it and step(). Compute the loss from this optimizer's "
        "model, with no .detach(), .item(), argmax or torch.tensor() on the way."
    )
    return _Suspicion("no gradients", message, advice, members, optimizer.line, _since(members))
