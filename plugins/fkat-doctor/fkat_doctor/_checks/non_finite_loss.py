"""non_finite_loss: the first step whose loss is NaN or infinite."""

import math
import time

from fkat_core import Finding
from fkat_doctor._check import Check, Result, Results
from fkat_doctor._evidence.collector import Evidence
from fkat_doctor._evidence.lines import location_fields
from fkat_doctor._evidence.losses import NonFinite

_WAIT_FOR_OTHER_RANKS = 1.0  # seconds in which one of them may say that it had such a loss earlier
_WAIT_FOR_CAUSE = 3.0


class NonFiniteLoss(Check):
    order = 70

    def __init__(self, evidence: Evidence) -> None:
        super().__init__(evidence)
        self._is_judged = False
        self._finding: Finding | None = None

    def check(self, final: bool, earlier: Results) -> Result:
        run, losses = self.evidence.run, self.evidence.losses
        if (bad := losses.first_non_finite) is None:
            return Result()
        if not self._is_judged:
            if run.world_size > 1 and not final and time.monotonic() < bad.time + _WAIT_FOR_OTHER_RANKS:
                return Result()
            self._is_judged = True
            if not losses.a_rank_was_non_finite_at(bad.step - 1):  # or it came with another rank's gradients
                self._finding = _finding(bad, run.rank)
        if self._finding is None:
            return Result()
        # A plugin that watches more than the loss may know the cause, now or a little later.
        if explain := getattr(run.hook, "explain_non_finite_loss", None):
            told = explain(finding=self._finding)
            if isinstance(told, Finding):
                return Result([told])
            if told or (not final and time.monotonic() < bad.time + _WAIT_FOR_CAUSE):
                return Result()
        return Result([self._finding])


def _finding(bad: NonFinite, rank: int) -> Finding:
    before = [] if bad.last_finite is None else [f"The last finite one was {bad.last_finite:.4g}"]
    steps = f"steps {bad.step - 1} and {bad.step}" if bad.step > 1 else "that step"
    return Finding(
        "non_finite_loss",
        f"The loss is {'NaN' if math.isnan(bad.value) else 'infinite'} at step {bad.step}, for the first time.",
        rank,
        bad.step,
        advice=f"Check the batches of {steps}, and the learning rate: a bad gradient shows in the loss only a step "
        f"later. To find the operation, run {steps} under torch.autograd.detect_anomaly(), or use fkat-numerics.",
        evidence=[f"The loss is {bad.value}", *before],
        key="non_finite_loss",
        **location_fields(bad.line),
    )
