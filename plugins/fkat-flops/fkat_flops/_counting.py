"""Counts a window's operators, eager and compiled. torch is imported only when a window opens."""

import contextlib
import sys
from typing import TYPE_CHECKING, NamedTuple

from fkat_core import Run, Stage
from fkat_flops._count import Count

if TYPE_CHECKING:
    from fkat_flops._compiled import CompiledCalls
    from fkat_flops._tracer import Tracer


class _Lingering(NamedTuple):
    """A tracer that has stopped but is still on torch's mode stack, and the stage in which it began."""

    tracer: "Tracer"
    stage: Stage | None


class OperatorCounter:
    """Starts and removes what counts operators. `compiled` is the option of that name."""

    def __init__(self, compiled: str) -> None:
        self.tracer: Tracer | None = None
        self.lingering: list[_Lingering] = []
        self._compiled = compiled
        self._compiled_calls: CompiledCalls | None = None

    def start(self, run: Run, is_unasked: bool, undo: contextlib.ExitStack) -> None:
        """Count until `undo` is closed."""
        from fkat_flops._tracer import Tracer
        from fkat_torch.dynamo import would_notice_a_dispatch_mode

        if is_unasked and self._compiled != "eager" and would_notice_a_dispatch_mode():
            run.budget.leave_out("the count of operators, for which this version of torch would compile again.")
            return
        if self._compiled == "eager":
            _run_eagerly(run, undo)
        elif self._compiled == "graph" and "torch._dynamo" in sys.modules:
            self._follow_compiled_calls(undo)

        elsewhere = self._compiled_calls.seen_by_current_pass if self._compiled_calls else None
        self.tracer = Tracer(elsewhere)
        undo.callback(self.remove_lingering, run)
        undo.callback(self.lingering.append, _Lingering(self.tracer, run.stage))
        undo.callback(setattr, self, "tracer", None)
        self.tracer.start()

    def take(self) -> Count:
        """What has been counted since the last call."""
        count = self.tracer.take() if self.tracer else Count()
        if self._compiled_calls:
            count += self._compiled_calls.take()
        return count

    def remove_lingering(self, run: Run) -> None:
        """Take stopped tracers off torch's mode stack, where that is safe.

        A plain loop's validation may cut a window short from inside any `with` block, so there a tracer stays until
        that stage is over.
        """
        has_trainer = run.bridge.trainer is not None
        remaining = []
        for lingering in self.lingering:
            may_leave = has_trainer or run.stage in (lingering.stage, None)
            if not lingering.tracer.stop(may_leave=may_leave):
                remaining.append(lingering)
        self.lingering[:] = remaining

    def _follow_compiled_calls(self, undo: contextlib.ExitStack) -> None:
        from fkat_flops._compiled import CompiledCalls

        undo.callback(setattr, self, "_compiled_calls", None)
        self._compiled_calls = CompiledCalls()
        undo.enter_context(self._compiled_calls.following())


def _run_eagerly(run: Run, undo: contextlib.ExitStack) -> None:
    from fkat_flops._eager import has_compiled_flex_attention
    from fkat_torch.dynamo import running_eagerly

    if has_compiled_flex_attention():
        run.warn("the model uses flex attention, so it stays compiled, and the count misses its fused products.")
    else:
        undo.enter_context(running_eagerly())
