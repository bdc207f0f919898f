"""communication_bound: all ranks spend much of a step in collectives, the last to arrive included."""

import math

from fkat_core import Finding, format_seconds
from fkat_doctor._analysis.cost import has_lasted, saving
from fkat_doctor._analysis.lockstep import lockstep
from fkat_doctor._check import Check, Result, Results
from fkat_doctor._evidence.lines import location_fields
from fkat_doctor._evidence.user_code import SETTINGS

_SHORTEST_WAIT, _LEAST_SHARE = 0.008, 0.35  # both without the time spent waiting for a core
_LEAST_SHARE_IF_NEEDLESS = 0.2  # as DDP's no_sync costs nothing, while FSDP's costs memory
_AFFORDABLE_SHARE, _MOST_ACCUMULATED = 0.2, 16


class CommunicationBound(Check):
    order = 44
    needs = ("straggler", "moving_straggler")
    runs_on = ("trend",)

    def check(self, final: bool, earlier: Results) -> Result:
        evidence, profiles = self.evidence, self.evidence.ranks.profiles
        if any(result.suspected_ranks for result in earlier.values()) or not (steps := lockstep(profiles)):
            return Result()
        wait, count = steps.communication, evidence.steps.count
        own = profiles[min(profiles)]
        where, batches = own["waits_at"], round(own["batches"])
        lacks_no_sync = not where and batches > 1 and not (evidence.trainer.style or evidence.sampler.has_seen_no_sync)
        least_share = _LEAST_SHARE_IF_NEEDLESS if lacks_no_sync and evidence.sampler.has_seen_ddp else _LEAST_SHARE
        net = wait * (1 - steps.queued)
        if net < max(_SHORTEST_WAIT + steps.scheduling_delay, least_share * steps.seconds * (1 - steps.queued)):
            return Result()
        if not has_lasted(wait * count, final):
            return Result()
        times = wait / max(steps.seconds - wait, 1e-6) * (1 - _AFFORDABLE_SHARE) / _AFFORDABLE_SHARE
        times = min(2 ** math.ceil(math.log2(times)), _MOST_ACCUMULATED)
        if where:
            advice = f"Call this collective once in {times} steps, or send all its values in one tensor."
        elif lacks_no_sync:
            advice, times = f"Run the first {batches - 1} of each step's {batches} batches under no_sync().", batches
            where = location_fields(evidence.user_code.setting([r"\.backward\("]))
        else:
            advice = f"Accumulate {times * batches} batches a step, all but the last under no_sync(), or enlarge them."
        saved = wait * count * (1 - 1 / times)
        finding = Finding(
            "communication_bound",
            f"All ranks spend {format_seconds(wait)} of a step in collectives ({wait / steps.seconds:.0%} of it).",
            evidence.run.rank,
            phase="wait",
            advice=f"{advice} {saving(saved, steps.seconds * count)}",
            evidence=[f"No rank is late: waiting for the slowest adds {format_seconds(steps.imbalance)}"],
            cost=saved,
            key="communication_bound",
            **where or location_fields(evidence.user_code.setting(SETTINGS["wait"])),
        )
        return Result([finding])
