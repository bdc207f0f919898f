"""Boils down what the ranks of a group have posted, so that the record of a thousand ranks stays small."""

import sys
from collections import Counter
from collections.abc import Hashable, Iterable

from fkat_audit._evidence.replica import Replica
from fkat_audit._facts import LearningInEval, LoaderFacts, RankGroup

Weights = dict[int, list[int]]
"""By step, a digest of each part of one rank's model."""


def compare(
    by_rank: dict[int, Replica],
    in_eval: dict[int, LearningInEval],
    is_over: bool,
) -> RankGroup:
    """Compare the ranks of one group. `in_eval` has a part that learns in eval mode, for each rank that has one."""
    ranks = list(by_rank)
    replicas = list(by_rank.values())
    first = replicas[0]
    weights = [dict(replica["weights"]) for replica in replicas]
    are_alike = _are_equal(replica["structure"] for replica in replicas)
    steps = _common_steps(weights) if are_alike else []
    table = [_digests_by_part(weights, step) for step in steps]
    latest = table[-1] if table else []
    trails = [set(replica["trail"]) for replica in replicas]
    followed = sorted(set.intersection(*trails), key=int)
    compared = min(len(replica["batches"]) for replica in replicas)
    first_batches = _firsts(replica["batches"] for replica in replicas)
    loaders = [_loader_of(replica) for replica in replicas]
    rank_in_eval = _rank_in_eval(by_rank, in_eval)
    return RankGroup(
        kind=first["kind"],
        ranks=ranks,
        first_step=first["first_step"],
        is_over=is_over,
        must_agree=all(replica["must_agree"] for replica in replicas),
        has_stages=any(replica["is_stage"] for replica in replicas),
        have_same_rates=_are_equal(tuple(replica["settings"]) for replica in replicas),
        wrapper_line=first["wrapper_line"],
        optimizer_line=first["optimizer_line"],
        parts=first["parts"],
        wrapped_parts=first["wrapped_parts"],
        steps=steps,
        versions=[_count_versions(parts) for parts in table],
        changed_parts=[part for part, digests in enumerate(latest) if digests != table[0][part]],
        odd_ranks=[_odd_ranks(ranks, digests) for digests in latest],
        are_out_of_step=bool(steps) and _are_out_of_step(weights, steps[-1]),
        followed_steps=len(followed),
        have_met=bool(followed) and _have_met(replicas, followed),
        loader=loaders[0],
        is_data_split=all(loader and loader.replicas == len(ranks) for loader in loaders),
        uses_accelerate="accelerate.accelerator" in sys.modules,
        compared_batches=compared,
        have_same_batches=_are_equal(tuple(replica["batches"][:compared]) for replica in replicas),
        do_batches_vary=len(set(first["batches"][:compared]) - {None}) > 1,
        have_own_first_batches=len(set(first_batches)) == len(first_batches),
        first_losses=len(set(_firsts(replica["losses"] for replica in replicas))),
        have_same_first_loss=_are_equal(tuple(replica["losses"][:1]) for replica in replicas),
        dropout_seeds=len({replica["seed"] for replica in replicas} - {None}),
        rank_in_eval=rank_in_eval,
        send_weights=any(replica["sends_weights"] for replica in replicas),
        part_in_eval=None if rank_in_eval is None else in_eval[rank_in_eval],
    )


def _common_steps(weights: list[Weights]) -> list[int]:
    return sorted(set.intersection(*map(set, weights)))


def _digests_by_part(weights: list[Weights], step: int) -> list[tuple[int, ...]]:
    """For each part of the model, the ranks' digests at this step."""
    by_rank = [own[step] for own in weights]
    return list(zip(*by_rank, strict=True))


def _count_versions(parts: list[tuple[int, ...]]) -> list[int]:
    return [len(set(digests)) for digests in parts]


def _firsts(by_rank: Iterable[list[int | None]]) -> list[int]:
    """The first digest of each rank that has one."""
    return [digests[0] for digests in by_rank if digests and digests[0] is not None]


def _loader_of(replica: Replica) -> LoaderFacts | None:
    return LoaderFacts(**replica["loader"]) if replica["loader"] else None


def _rank_in_eval(by_rank: dict[int, Replica], in_eval: dict[int, LearningInEval]) -> int | None:
    """The first rank that trains with its dropout off, if another has it on."""
    with_dropout = {rank for rank, replica in by_rank.items() if replica["seed"] is not None}
    if not with_dropout:
        return None
    without_dropout = by_rank.keys() - with_dropout
    return min(without_dropout.intersection(in_eval), default=None)


def _are_equal(values: Iterable[Hashable]) -> bool:
    return len(set(values)) == 1


def _odd_ranks(ranks: list[int], digests: tuple[int, ...]) -> list[int]:
    usual = Counter(digests).most_common(1)[0][0]
    return [rank for rank, digest in zip(ranks, digests, strict=True) if digest != usual]


def _are_out_of_step(weights: list[Weights], step: int) -> bool:
    """Whether a rank has, at `step`, the weights that another had at a different step, as when it counts one more."""
    latest = {tuple(own[step]) for own in weights}
    for own in weights:
        at_other_steps = {tuple(digests) for digests in own.values()} - {tuple(own[step])}
        if latest & at_other_steps:
            return True
    return False


def _have_met(replicas: list[Replica], steps: list[str]) -> bool:
    """Whether two ranks had the same weights at one of these steps or at the end, other than their first."""
    trails = [replica["trail"] for replica in replicas]
    initial = {trail[steps[0]] for trail in trails}
    for step in steps:
        if _has_duplicates([trail[step] for trail in trails if trail[step] not in initial]):
            return True
    at_the_end = [replica["last_weights"] for replica in replicas]
    return _has_duplicates([digest for digest in at_the_end if digest is not None])


def _has_duplicates(digests: list[int]) -> bool:
    return len(set(digests)) < len(digests)
