"""The part that serves an explicit `Run`. Under `fkat run`, the bridge needs no plugin."""

import sys
from typing import Any

from fkat_core import Bridge, Run, hookimpl


class Loop:
    """Finds the steps of a plain PyTorch loop, and the phases, model and loss inside `run.steps`."""

    def __init__(self) -> None:
        self._assistant: Any = None
        self._resting: Any = None  # the probes of `fkat run`, while a trainer's own bridge drives
        self._open_stages = 0

    @hookimpl(tryfirst=True)  # other plugins look for the model in this hook
    def on_stage_start(self, run: Run) -> None:
        if run.bridge.trainer is not None:
            self._rest()
        if run.bridge.name != Bridge.name or "torch" not in sys.modules:
            return
        if self._assistant and self._assistant.serves(run):
            return
        from fkat_loop._assistant import Assistant
        from fkat_loop._probes import probes

        is_first, self._assistant = self._assistant is None, Assistant(run)
        if probes.lasting:
            probes.listener.assistant = self._assistant  # type: ignore[attr-defined]
        else:
            probes.listener = self._assistant
            if is_first:
                probes.install()

    @hookimpl
    def on_stage_end(self) -> None:
        self._open_stages -= 1
        if self._open_stages <= 0:
            self._wake()

    @hookimpl
    def on_crash(self) -> None:
        self._wake()

    @hookimpl
    def on_finish(self) -> None:
        self._wake()
        if self._assistant:
            from fkat_loop._listener import Listener
            from fkat_loop._probes import probes

            self._assistant = None
            if probes.lasting:
                probes.listener.assistant = Listener()  # type: ignore[attr-defined]
            else:
                probes.remove()

    def _rest(self) -> None:
        self._open_stages += 1
        if (module := sys.modules.get("fkat_loop._probes")) and module.probes.lasting:
            self._resting = module.probes
            self._resting.uncover_steps()

    def _wake(self) -> None:
        probes, self._resting, self._open_stages = self._resting, None, 0
        if probes:
            probes.cover_steps()
