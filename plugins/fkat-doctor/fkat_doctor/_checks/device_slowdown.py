"""slowdown, where it is the device that takes longer over a step's work."""

from fkat_core import Finding, Phase, format_seconds
from fkat_doctor._analysis.cost import is_worth_telling
from fkat_doctor._analysis.onset import find_onset, stands_above
from fkat_doctor._check import Check, Result, Results
from fkat_doctor._evidence.device import WORKING
from fkat_doctor._evidence.statistics import quantile

_PHASES: tuple[Phase, ...] = ("forward", "backward", "optimizer")
_FEWEST_BEFORE, _FEWEST_AFTER = 6, 6
_LEAST_GROWTH, _LEAST_RATIO = 0.002, 1.4
_MOST_IDLE, _SECONDS_SAMPLED = 0.2, 2.0  # beyond which the host may be what has slowed


class DeviceSlowdown(Check):
    order = 12
    needs = ("slowdown",)
    runs_on = ("trend",)

    def check(self, final: bool, earlier: Results) -> Result:
        evidence, steps = self.evidence, self.evidence.device.steps
        if earlier["slowdown"].findings or len(steps) < _FEWEST_BEFORE + _FEWEST_AFTER:
            return Result()
        phases = _PHASES[:1] if evidence.run.world_size > 1 else _PHASES  # the later ones may wait for another rank
        values = [sum(step.work.get(phase, 0.0) for phase in phases) for step in steps]
        onset, gradual = find_onset(values)
        early, late = slice(max(onset, _FEWEST_BEFORE)), slice(-_FEWEST_AFTER, None)
        before, after = quantile(values[early]), quantile(values[late])
        if after < max(before * _LEAST_RATIO, before + _LEAST_GROWTH) or not stands_above(values[late], values[early]):
            return Result()
        at_first, now = (quantile(step.seconds for step in steps[part]) for part in (early, late))
        ended = max(evidence.steps.recent["time"], default=0.0)
        samples = evidence.samples.between(ended - max(_FEWEST_AFTER * now, _SECONDS_SAMPLED), ended)
        if sum(sample.device not in WORKING for sample in samples) >= _MOST_IDLE * len(samples):
            return Result()
        first = steps[onset].number
        cost = (now - at_first) * (evidence.run.step - first) / (2 if gradual else 1)
        if not is_worth_telling(cost, final):
            return Result()
        grown = {
            phase: [quantile(step.work.get(phase, 0.0) for step in steps[part]) for part in (early, late)]
            for phase in phases
        }
        how = "have grown steadily" if gradual else "jumped"
        finding = Finding(
            "slowdown",
            f"From step {first}, steps {how} from {format_seconds(at_first)} to {format_seconds(now)} on the device, "
            "which is busy throughout.",
            evidence.run.rank,
            first,
            phase=max(phases, key=lambda phase: grown[phase][1] - grown[phase][0]),
            advice="Look for larger batches or longer sequences, or for a device that is throttled or shared. "
            "`fkat profile torchprof` shows the kernels.",
            evidence=[f"{phase}: {', then '.join(map(format_seconds, pair))}" for phase, pair in grown.items()],
            cost=cost,
            key="slowdown",
        )
        return Result([finding])
