"""Parameters that do not learn. One whose weights have ever changed is trusted, whatever changed them."""

from collections import defaultdict
from collections.abc import Iterator

import attrs

from fkat_audit._evidence.census import OptimizerFacts
from fkat_audit._evidence.history import Histories, History
from fkat_audit._report import Report, counted, listed
from fkat_core import Finding, Frame

_FEWEST_BATCHES = 10
_STRAY_PATIENCE = 20
_PATIENCE = 256
"""Steps. A warm-up, or a network whose turn has not come, looks like a fault for a while."""
_LONGEST_STEP = 16
"""So many batches count as a step, for a job in which no update ever comes."""
_WELL_SAMPLED = 1024
"""The samples of a larger tensor may all miss the rows of an embedding that are in use."""


@attrs.frozen
class _Suspicion:
    key: str
    message: str
    advice: str
    parameters: list[History]
    frame: Frame | None
    since: tuple[int, int]
    """A step and a batch."""
    patience: int | None = _PATIENCE
    """In steps. With None, only the end of training confirms it."""
    fewest_batches: int = _FEWEST_BATCHES


class UntrainedParameters:
    def __init__(self, histories: Histories, report: Report) -> None:
        self.has_doubts = False
        """Something looks wrong that time may cure, so the next audit should come soon."""
        self._histories = histories
        self._report = report
        self._has_reported = False

    def judge(self, is_last: bool) -> None:
        self.has_doubts, now = False, self._histories.now
        if self._has_reported:  # one cause tends to show in several ways
            return
        for suspicion in self._suspicions():
            steps, batches = now[0] - suspicion.since[0], now[1] - suspicion.since[1]
            is_overdue = suspicion.patience is not None and max(steps, batches // _LONGEST_STEP) >= suspicion.patience
            if is_overdue or (is_last and batches >= suspicion.fewest_batches):
                weights = sum(one.now.size for one in suspicion.parameters)
                finding = Finding(
                    "untrained_parameters",
                    suspicion.message,
                    step=suspicion.since[0],
                    advice=suspicion.advice,
                    evidence=[
                        f"They are {_names(suspicion.parameters, 20)}, with {weights:,} weights on this rank.",
                        f"Samples of them were compared over {batches:,} batches, up to step {now[0]:,}.",
                    ],
                    key=suspicion.key,
                )
                self._report(finding, suspicion.frame)
                self._has_reported, self.has_doubts = True, False
                return
            self.has_doubts = True

    def _suspicions(self) -> Iterator[_Suspicion]:
        everything, trained = self._histories.all(), defaultdict(list)
        for history in everything:
            if history.now.optimizer:
                trained[history.now.optimizer].append(history)
        if trained and (strays := _strays(everything)):
            yield _in_no_optimizer(strays, trained)
        anything_learns = any(one.has_changed for one in everything)
        nothing_learns = self._histories.are_all and not anything_learns
        for optimizer, members in trained.items():
            found = (
                _rate_is_zero(optimizer, members)
                or _graph_is_cut(optimizer, members, self._histories.cuts)
                or _lost_in_rounding(optimizer, members)
                or _never_steps(optimizer, members)
                or (_no_gradients(optimizer, members, everything) if nothing_learns else None)
            )
            if found and anything_learns and not any(one.has_changed for one in members):
                yield attrs.evolve(found, patience=None)  # this optimizer's turn may come at any time
            elif found:
                yield found


def _names(histories: list[History], limit: int = 4) -> str:
    return listed([one.now.name for one in histories], limit)


def _since(histories: list[History]) -> tuple[int, int]:
    return max(one.since for one in histories)


def _strays(histories: list[History]) -> list[History]:
    trained = [one for one in histories if one.had_optimizer and one.had_gradient]
    strays = [one for one in histories if one.fed and not (one.had_optimizer or one.has_changed)]
    if not all(one.now.in_eval for one in trained):  # a part that is kept in eval mode is frozen on purpose
        strays = [one for one in strays if not one.now.in_eval]
    # So is a separate copy of a network that is trained: a teacher or a target.
    sizes: dict[int | None, list[int]] = defaultdict(list)
    for one in histories:
        sizes[one.now.root].append(one.now.size)
    roots = {one.now.root for one in trained}
    copies = {root for root in sizes if root not in roots and any(sizes[root] == sizes[other] for other in roots)}
    # With master weights, the optimizer has copies in full precision, which are in no module.
    has_masters = any(one.now.module is None and one.now.size > 1 for one in trained)
    return [one for one in strays if one.now.root not in copies and not (has_masters and one.now.half_dtype)]


def _in_no_optimizer(strays: list[History], trained: dict[OptimizerFacts, list[History]]) -> _Suspicion:
    roots = {one.now.root for one in strays}

    def blame(optimizer: OptimizerFacts) -> tuple[bool, bool]:
        """Whether it holds parameters that the model has lost, and whether it trains the same model."""
        members = trained[optimizer]
        is_stale = any(one.is_starved and one.now.module is None for one in members)
        return is_stale or all(one.is_starved for one in members), any(one.now.root in roots for one in members)

    optimizer = max(trained, key=blame)
    subject = counted(len(strays), "parameter", "gets gradients and is", "get gradients and are")
    advice = (
        f"This {optimizer.name} holds parameters that the model no longer uses. Make it after the model is complete: "
        "after any layer is replaced, and after the model is copied, resized or sharded."
        if blame(optimizer)[0]
        else f"Pass them to this {optimizer.name}. A layer in a plain list or dict needs nn.ModuleList or "
        "nn.ModuleDict, and one that is added or unfrozen later needs add_param_group. If they are meant to be "
        "frozen, call requires_grad_(False) on them."
    )
    message = f"{subject} in no optimizer: {_names(strays)}."
    return _Suspicion("no optimizer", message, advice, strays, optimizer.frame, _since(strays), _STRAY_PATIENCE, 4)


def _rate_is_zero(optimizer: OptimizerFacts, members: list[History]) -> _Suspicion | None:
    """For one group among others, that is a way to freeze it. For all, if it is asked for, a way to measure speed."""
    idle = [one.idle_since for one in members if one.idle_since]
    if optimizer.is_set_to_zero or len(idle) < len(members) or not any(one.had_gradient for one in members):
        return None
    since = max(idle)
    message = (
        f"The learning rate of {optimizer.name} is 0 from step {since[0]:,} on, so it does not change its "
        f"{counted(len(members), 'parameter')}."
    )
    advice = (
        "Give the scheduler the real number of steps, and call scheduler.step() as often as it expects: once for "
        "each update, or once for each epoch."
        if any(one.has_changed for one in members)
        else "Set a learning rate above 0. A warm-up starts at 0 and stays there until scheduler.step() is called, so "
        "call that after each optimizer.step()."
    )
    fewest = max(_FEWEST_BATCHES, since[1] // 4)  # a schedule may well end with a few steps at 0
    return _Suspicion("learning rate", message, advice, members, optimizer.frame, since, fewest_batches=fewest)


def _graph_is_cut(
    optimizer: OptimizerFacts, members: list[History], cuts: dict[int | None, Frame | None]
) -> _Suspicion | None:
    if not (cut := [one for one in members if one.now.module in cuts and one.is_starved]):
        return None
    subject = counted(len(cut), "parameter", "is", "are")
    message = f"The graph is cut: {subject} used in the forward pass, and no gradient comes back to {_names(cut)}."
    advice = (
        "The input of the layer that follows them is in no graph. Remove the .detach(), .data, .numpy() or "
        "torch.tensor() before it. If they are meant to be frozen, call requires_grad_(False) on them."
    )
    return _Suspicion("cut", message, advice, cut, cuts[cut[0].now.module] or optimizer.frame, _since(cut))


def _lost_in_rounding(optimizer: OptimizerFacts, members: list[History]) -> _Suspicion | None:
    halves = [one for one in members if one.now.half_dtype and one.pushed and one.now.learning_rate != 0]
    # An optimizer that never steps is another matter, and a learning rate that still rises may yet be enough.
    is_stepped = any(one.has_changed or one.was_written for one in halves)
    if not is_stepped or any(one.rate_rises for one in halves):
        return None
    lost = sum(one.now.size * len(one.pushed - one.moved) / len(one.pushed) for one in halves)
    if (share := lost / sum(one.now.size for one in halves)) <= 0.5:
        return None
    message = (
        f"{share:.0%} of the {halves[0].now.half_dtype} weights that get gradients never change: at this learning "
        "rate, their updates are lost in rounding."
    )
    advice = "Keep the weights in float32, and compute in half precision with torch.autocast or bf16-mixed."
    return _Suspicion("half precision", message, advice, halves, optimizer.frame, _since(halves))


def _never_steps(optimizer: OptimizerFacts, members: list[History]) -> _Suspicion | None:
    is_pushed = any(one.pushed and one.fed and one.now.learning_rate != 0 for one in members)
    if not is_pushed or any(one.has_changed or one.rate_rises for one in members):
        return None
    message = f"{optimizer.name} never changes its {counted(len(members), 'parameter')}, although there are gradients."
    advice = "Call this optimizer's step() after backward(). If it is called, check the learning rate."
    return _Suspicion("no update", message, advice, members, optimizer.frame, _since(members))


def _no_gradients(optimizer: OptimizerFacts, members: list[History], everything: list[History]) -> _Suspicion | None:
    are_zero = any(one.now.size <= _WELL_SAMPLED and one.now.gradient for one in members)
    if any(one.had_signal if are_zero else one.had_gradient or one.was_written for one in everything):
        return None
    message = (
        f"{optimizer.name} has no gradient for any of its {counted(len(members), 'parameter')} when it steps, so "
        "nothing is learnt."
    )
    advice = (
        "Call zero_grad() before backward(), and not between it and step(). Compute the loss from this optimizer's "
        "model, with no .detach(), .item(), argmax or torch.tensor() on the way."
    )
    return _Suspicion("no gradients", message, advice, members, optimizer.frame, _since(members))
