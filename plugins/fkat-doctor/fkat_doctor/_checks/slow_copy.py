"""input_bound, where the batches are ready and it is their copy to the device that takes the time."""

from collections import defaultdict
from itertools import pairwise

from fkat_core import Finding, Frame, format_seconds
from fkat_doctor._analysis.cost import is_worth_telling, saving
from fkat_doctor._check import Check, Result, Results
from fkat_doctor._evidence.device import WORKING
from fkat_doctor._evidence.lines import by_line, hottest, location_fields, seconds_of, top_lines
from fkat_doctor._evidence.samples import Sample
from fkat_doctor._evidence.statistics import mean
from fkat_doctor._evidence.steps import TypicalSteps

_SHORTEST, _LEAST_SHARE = 0.004, 0.2
_FEWEST_SAMPLES = 8
_OFTEN = 0.2  # more often than a sample is put in the wrong phase


class SlowCopy(Check):
    order = 25
    runs_on = ("trend",)

    def check(self, final: bool, earlier: Results) -> Result:
        evidence, typical = self.evidence, self.evidence.typical
        if typical is None or evidence.run.rank or not evidence.device.ask:
            return Result()
        copying = [sample for sample in typical.samples if sample.site.copying]
        if typical.a_step(copying) < (least := max(_SHORTEST, _LEAST_SHARE * typical.seconds)):
            return Result()
        evidence.sampler.capture("copies")
        costly = [sample for sample in copying if sample.device == "idle"] + _on_the_bus(typical, copying)
        if (seconds := typical.a_step(costly)) < least:
            return Result()
        steps, lines = evidence.steps.count, by_line(costly)
        if len(costly) < _FEWEST_SAMPLES or not is_worth_telling(seconds * steps, final):
            return Result(suspected_phase="input")
        finding = Finding(
            "input_bound",
            f"Each step takes {format_seconds(seconds)} to copy its batch to the device "
            f"({seconds / typical.seconds:.0%} of its time).",
            evidence.run.rank,
            phase="input",
            advice=f"Use pinned memory: set {evidence.trainer.loader_setting('pin_memory')}=True, and copy with "
            f"non_blocking=True. {saving(seconds * steps, typical.seconds * steps, at_most=True)} "
            "Or send fewer bytes, such as uint8 images, and convert them on the device.",
            evidence=[typical.described(), *top_lines(lines, "the copying")],
            cost=seconds * steps,
            key="copy to the device",
            **location_fields(hottest(lines)[0]),
        )
        return Result([finding], suspected_phase="input")


def _on_the_bus(typical: TypicalSteps, copying: list[Sample]) -> list[Sample]:
    """A blocking copy also waits for all work before it. Its own time begins once the device is level with the host."""
    follows_a_module: dict[Frame | None, list[bool]] = defaultdict(list)
    for earlier, later in pairwise(typical.samples):
        if later.site.copying and not earlier.site.copying:
            is_same_phase = (earlier.step, earlier.phase) == (later.step, later.phase)
            follows_a_module[later.site.frame].append(earlier.site.in_module and is_same_phase)
    after_a_module = {line for line, times in follows_a_module.items() if mean(times) > _OFTEN}
    blocked = [sample for sample in copying if sample.device in WORKING and sample.site.frame not in after_a_module]
    level, behind = ([sample for sample in blocked if sample.device == state] for state in ("level", "behind"))
    if len(level) < _FEWEST_SAMPLES:
        return []
    scale = seconds_of(blocked) / seconds_of(level + behind)  # only steps that are timed tell the two apart
    return [sample._replace(seconds=sample.seconds * scale) for sample in level]
