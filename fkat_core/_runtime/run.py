"""`Run` as a script uses it: a `with` block around a training loop."""

import contextlib
from collections.abc import Iterable, Iterator
from types import TracebackType
from typing import Any, Self, TypeVar

from fkat_core._bridge import Bridge
from fkat_core._cluster import ranks
from fkat_core._events import PHASES, STAGES, Phase, Stage
from fkat_core._runtime.lifetime import innermost
from fkat_core._runtime.services import RunServices
from fkat_core._summary import inline
from fkat_core._text.messages import unknown

T = TypeVar("T")


class Run(RunServices):
    """Records a job from `with Run() as run:` on.

    Keyword arguments are settings, and outrank the file and the environment: `plugins`, `dir`, `run_id`,
    `config` and the rest of the core's, and a mapping of options under each plugin's name.
    `model` is for the plugins that look into one.
    """

    def __init__(self, *, model: Any = None, **settings: Any) -> None:
        super().__init__(model, settings)

    def __enter__(self) -> Self:
        current = innermost()
        if current and current.is_implicit:
            current.give_way()
        self._lifetime.start(ranks.locate(), ranks.fresh_run_id(), Bridge(self._model))
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: TracebackType | None) -> None:
        if not self._lifetime.is_open:
            return
        self._lifetime.loop.settle(error, ending=True)
        if error is not None:
            self.driver.fail(error)
        self.finish()
        inline.show_in_notebook(self.folder, self.rank)
        stop = self._session.outcome.stop
        would_succeed = error is None or (isinstance(error, SystemExit) and not error.code)
        if stop and stop.exit_code and would_succeed:
            raise SystemExit(stop.exit_code)

    def steps(self, iterable: Iterable[T], stage: Stage = "train", accumulate: int = 1) -> Iterator[T]:
        """Yield the batches, taking every `accumulate` of them as one step. Use it once for each epoch."""
        if stage not in STAGES:
            raise ValueError(unknown("stage", stage, STAGES))
        if accumulate < 1:
            raise ValueError(f"accumulate must be at least 1, not {accumulate}")
        self._lifetime.join_peers(ranks.locate(), self.bridge)
        if self.driver.bridge is None or self.driver.bridge.name != Bridge.name:
            self.driver.attach(Bridge(self._model))
        return self._lifetime.loop.steps(iterable, stage, accumulate)

    @contextlib.contextmanager
    def phase(self, phase: Phase) -> Iterator[None]:
        """Count the block's time as this phase."""
        if phase not in PHASES:
            raise ValueError(unknown("phase", phase, PHASES))
        driver = self.driver
        if driver.bridge and phase in ("forward", "backward", "optimizer"):
            driver.bridge.marked_by_hand = True
            driver.bridge.opening_phase = "other"
        before = driver.phase
        driver.mark(phase)
        yield
        driver.mark(before)  # not after an exception, whose report names the phase

    def resume(self, step: int) -> None:
        """Count on from a checkpoint's step."""
        self._lifetime.join_peers(ranks.locate(), self.bridge)
        self.driver.resume(step)

    def start_trial(self, model: Any = None) -> None:
        """Say, between two loops, that the steps that follow train another model, or the same one from scratch.

        `model` replaces the one that the run was given, even if it is None.
        """
        self._lifetime.loop.settle()
        self.driver.detach()
        self._model = model
        self.trials.start()

    @property
    def should_stop(self) -> bool:
        """Whether to save a checkpoint and leave the loop. It turns true at the same step on every rank."""
        return self._session.outcome.stop is not None

    def finish(self) -> None:
        """End the run in this process, and wait for reports and sinks. It is called at exit if need be."""
        self._lifetime.finish()
