"""Marks the phases inside `run.steps`, whose loop knows only where batches begin and end."""

import weakref
from threading import get_ident
from typing import Any

from fkat_core import Phase, Run
from fkat_loop import _discovery
from fkat_loop._backwards import Backwards
from fkat_loop._listener import UNKNOWN_LOSS, Args, Kwargs, Listener, has_closure, loss_of
from fkat_torch.patching import has_raised


class PhaseMarker(Listener):
    def __init__(self, run: Run) -> None:
        self._driver = run.driver
        self._run = run
        self._bridge = bridge = run.bridge
        self._thread = get_ident()
        self._backwards = Backwards()
        self._step = run.step
        self._in_backward = self._in_closure = False
        model, optimizers = _discovery.model_and_optimizers()
        # Weakly, so that `del model` still frees the memory.
        if not bridge.optimizers:
            bridge.optimizers = list(map(weakref.ref, optimizers))
        if bridge.model is None and model is not None:
            bridge.model = weakref.ref(model)
        if bridge.model is not None and not bridge.marked_by_hand:
            bridge.opening_phase = "forward"

    def serves(self, run: Run) -> bool:
        return run.bridge is self._bridge

    def _is_listening(self) -> bool:
        return self._driver.bridge is self._bridge and not self._in_backward and get_ident() == self._thread

    def _mark(self, phase: Phase) -> None:
        if not self._bridge.marked_by_hand and self._driver.in_batch:
            self._driver.mark(phase)

    def backward_began(self, args: Args, kwargs: Kwargs) -> Any:
        if not self._is_listening() or (loss := loss_of(args, kwargs)) is None:
            return None
        if self._step != (step := self._run.step):
            self._step = step
            if not self._bridge.marked_by_hand:  # with no model or optimizer to find, only this shows training
                self._bridge.opening_phase = "forward"
            self._backwards.next_step()
        # The bridge's loss is cleared with each batch, and a new batch announces its own forward pass.
        self._backwards.just_ended &= self._bridge.loss is not None
        self._backwards.begin()
        self._bridge.loss, self._in_backward = None if loss is UNKNOWN_LOSS else loss, True
        self._mark("backward")
        return self

    def backward_ended(self, token: Any, outcome: Any) -> None:
        self._in_backward = False
        if not has_raised(outcome):
            self._mark("forward" if self._backwards.end() else "optimizer" if self._in_closure else "other")

    def update_began(self, args: Args, kwargs: Kwargs) -> None:
        if self._is_listening():
            self._backwards.just_ended, self._in_closure = False, has_closure(args, kwargs)
            self._mark("forward" if self._in_closure else "optimizer")

    def update_ended(self, optimizer: Any, outcome: Any) -> None:
        if self._is_listening():
            self._in_closure = False
            self._mark("other")

    def save_began(self, args: Args, kwargs: Kwargs) -> Any:
        if not self._is_listening() or (before := self._driver.phase) in ("checkpoint", "input"):
            return None
        self._driver.mark("checkpoint")
        return before

    def save_ended(self, before: Phase, outcome: Any) -> None:
        if not has_raised(outcome):
            self._driver.mark(before)
