"""straggler, where another rank is the slow one in each step, as with sequences of uneven length."""

from fkat_core import Finding, format_seconds
from fkat_doctor._analysis.cost import has_lasted, saving
from fkat_doctor._analysis.lockstep import lockstep
from fkat_doctor._check import Check, Result, Results

_SHORTEST_DELAY, _LEAST_STEP_SHARE = 0.005, 0.18  # both without what waiting for a core may account for
_QUEUE_MARGIN = 0.5  # of the time in that queue, which falls on the ranks unevenly
_MOST_FOR_ONE_RANK = 0.85  # of the steps


class MovingStraggler(Check):
    order = 42
    needs = ("straggler",)
    runs_on = ("trend",)

    def check(self, final: bool, earlier: Results) -> Result:
        evidence, profiles = self.evidence, self.evidence.ranks.profiles
        if earlier["straggler"].suspected_ranks or not (steps := lockstep(profiles)):
            return Result()
        net = steps.imbalance - _QUEUE_MARGIN * steps.queued * steps.seconds
        ((rank, times),), count = steps.slowest.most_common(1), steps.slowest.total()
        if (
            net < max(_SHORTEST_DELAY + steps.scheduling_delay / 3, _LEAST_STEP_SHARE * steps.seconds)
            or times > _MOST_FOR_ONE_RANK * count
        ):
            return Result()
        cost = steps.imbalance * evidence.steps.count
        if not has_lasted(cost, final):
            return Result()
        lines = [line for line in profiles[rank]["lines"] if line[2] != "backward"]
        _, _, phase, _, where = lines[0] if lines else (None, None, None, None, {})
        is_hugging_face = evidence.trainer.style == "TrainingArguments"
        how = "group_by_length" if is_hugging_face else "a sampler that groups samples by length"
        finding = Finding(
            "straggler",
            f"Each step waits {format_seconds(steps.imbalance)} for its slowest rank "
            f"({steps.imbalance / steps.seconds:.0%} of the step), which is another from step to step.",
            phase=phase,
            advice=f"Give all ranks as much work in a step, with {how}, or by packing sequences. "
            f"{saving(cost, steps.seconds * evidence.steps.count)}",
            evidence=[
                f"Rank {rank} was the slowest in {n} of {count} steps" for rank, n in steps.slowest.most_common(4)
            ],
            cost=cost,
            key="moving straggler",
            **where,
        )
        return Result([finding], suspected_ranks=frozenset(steps.slowest))
