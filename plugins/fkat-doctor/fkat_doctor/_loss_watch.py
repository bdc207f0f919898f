"""Records a loss that is not finite, unless another rank had it first or another plugin reports its cause."""

import threading
import time

import attrs

from fkat_core import Finding, Frame, Run, Timer, user_frame
from fkat_doctor._pace import PATIENCE
from fkat_doctor._record.losses import KEY, NonFinite
from fkat_doctor._record.places import line_of
from fkat_doctor._rules.non_finite_loss import finding_about


class LossWatch:
    """Records each trial's first non-finite loss, after a short wait in which its cause may be found."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._evidence = run.evidence()
        self._trials: set[int] = set()
        self._losses: dict[float, NonFinite] = {}  # by the time from which each is reported
        self._reported: list[NonFinite] = []
        self._timer: Timer | None = None
        self._is_over = False
        self._lock = threading.Lock()

    def note(self, step: int, value: float, last_finite: float | None) -> None:
        run = self._run
        if run.trials.number in self._trials:
            return
        self._trials.add(run.trials.number)
        if run.world_size > 1:
            run.share(_shared_key(step), run.rank)
        loss = NonFinite(step, str(value), last_finite, line_of(self._origin()))
        self._losses[time.monotonic() + PATIENCE] = loss
        if self._timer is None:
            self._timer = run.every(PATIENCE / 3, self.decide, own_thread=False)

    def decide(self, is_last: bool = False) -> None:
        """Record the losses whose wait is over. A timer keeps calling this, as a cause may still be found later."""
        with self._lock:
            if self._is_over:
                return
            self._is_over = is_last
            now = time.monotonic()
            self._look_for_causes(now)
            reported = []
            for due, loss in list(self._losses.items()):
                if is_last or now >= due or loss.cause:
                    reported.append(loss)
            if reported != self._reported:
                self._reported = reported
                self._evidence.put(KEY, reported)
                self._run.judge()

    def _look_for_causes(self, now: float) -> None:
        """Drop each loss that is explained elsewhere, or attach the finding that is to take its place."""
        for due, loss in list(self._losses.items()):
            if now < due and self._follows_another_rank(loss):
                del self._losses[due]
                continue
            cause = self._cause_of(loss)
            if isinstance(cause, Finding):
                self._losses[due] = loss._replace(cause=attrs.asdict(cause))
            elif cause:
                del self._losses[due]

    def _follows_another_rank(self, loss: NonFinite) -> bool:
        """Whether a rank had a non-finite loss a step earlier, in which case its gradients caused this one."""
        return self._run.world_size > 1 and self._run.shared(_shared_key(loss.step - 1)) is not None

    def _cause_of(self, loss: NonFinite) -> Finding | bool | None:
        explain = getattr(self._run.hook, "explain_non_finite_loss", None)
        return explain(finding=finding_about(loss, self._run.rank)) if explain else None

    def _origin(self) -> Frame | None:
        """The last line of the model's `training_step`, if it has one. The line running now only ended the batch."""
        training_step = getattr(type(self._run.bridge.model), "training_step", None)
        code = getattr(training_step, "__code__", None)
        if code is None:
            return None
        last = max(line or 0 for _, _, line in code.co_lines())
        return user_frame([Frame(code.co_filename, last, code.co_name)])


def _shared_key(step: int) -> str:
    return f"doctor/non-finite/{step}"
