"""Data-parallel replicas whose weights differ."""

from fkat_audit._facts import TRAIL_STEPS, RankGroup
from fkat_audit._wording import listed
from fkat_core import Finding

_FEWEST_STEPS = 8


def judge_replicas(group: RankGroup, is_run_over: bool) -> Finding | None:
    if len(group.steps) < 3:
        return None
    parts = _diverged_parts(group, is_run_over)
    if not parts:
        return None
    step = next(step for index, step in enumerate(group.steps) if _differing(group, index) & parts)
    odd = group.odd_ranks[min(parts)]
    reference = min(set(group.ranks) - set(odd))
    names = [group.parts[part] for part in sorted(parts)]
    where = "" if len(parts) == len(group.parts) else f", in {listed(names)}"
    noun = "ranks" if len(odd) > 1 else "rank"
    odd_ranks = listed([str(rank) for rank in odd])
    return Finding(
        "replicas_diverged",
        f"The weights of {noun} {odd_ranks} differ from rank {reference}'s by "
        f"step {step:,}{where}, so the ranks train different models.",
        rank=odd[0],
        step=step,
        location=group.optimizer_line if group.kind == "unwrapped" else group.wrapper_line,
        advice=_advice(group, parts),
        evidence=f"Samples of {len(parts)} of {len(group.parts)} parts of the model differ at step "
        f"{group.steps[-1]:,}.",
        key="replicas",
    )


def _differing(group: RankGroup, index: int) -> set[int]:
    """The parts in which any two ranks differed, at that one of the group's steps."""
    return {part for part, versions in enumerate(group.versions[index]) if versions > 1}


def _diverged_parts(group: RankGroup, is_run_over: bool) -> set[int]:
    if group.must_agree:
        return _parts_that_should_agree(group)
    return _parts_that_never_meet(group, is_run_over)


def _parts_that_should_agree(group: RankGroup) -> set[int]:
    if group.are_out_of_step:
        return set()
    # Outside DDP, parts that differ from the start are each rank's own, such as shards of a classifier.
    own = {part for part in _differing(group, 0) if part >= group.wrapped_parts}
    return (_differing(group, -1) & _differing(group, -2)) - own


def _parts_that_never_meet(group: RankGroup, is_run_over: bool) -> set[int]:
    """The trained parts of the model, if the ranks' weights have stayed apart to the end of the run.

    Under local SGD they differ too, and may be averaged at any time up to the end. A run that was cut short has to have
    been long, as its ranks may have been about to average.
    """
    if not (group.is_over or is_run_over):
        return set()
    if group.have_met or group.send_weights:
        return set()
    latest = group.versions[-1]
    are_all_apart = all(latest[part] == len(group.ranks) for part in group.changed_parts)
    steps_to_wait = _FEWEST_STEPS if group.is_over else TRAIL_STEPS - _FEWEST_STEPS
    if are_all_apart and group.followed_steps >= steps_to_wait and _are_replicas(group):
        return set(group.changed_parts)
    return set()


def _are_replicas(group: RankGroup) -> bool:
    """Whether the ranks are meant to train one model.

    Without DDP, they may be stages, shards, the members of an ensemble or the trials of a sweep.
    """
    if group.kind == "ddp":
        return True
    if group.has_stages or not group.have_same_rates:
        return False
    began_equal = not _differing(group, 0)
    have_own_data = group.have_own_first_batches and group.first_losses == len(group.ranks)
    return group.is_data_split or (began_equal and have_own_data)


def _advice(group: RankGroup, parts: set[int]) -> str:
    if group.kind == "unwrapped":
        return (
            "Nothing averages the ranks' gradients. Wrap the model in DistributedDataParallel, and call the wrapper "
            "in the forward pass."
        )
    if min(parts) >= group.wrapped_parts:
        return (
            "These parameters are outside DistributedDataParallel, so their gradients are not averaged. Make them "
            "part of the wrapped model, or wrap them too."
        )
    return (
        "Call this wrapper in the forward pass, and not its .module or the model inside, and take the last backward "
        "pass of each step outside no_sync(). Add every layer before wrapping. Any step of the optimizer or the "
        "scheduler, and any loading of weights, must happen on all ranks alike."
    )
