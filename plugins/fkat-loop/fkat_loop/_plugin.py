"""The plugin, which serves a loop inside `run.steps` and pauses the probes while a trainer has its own bridge.

An unmodified loop under `fkat run` does not need it: `_attach` starts that loop's bridge.
"""

import sys
from typing import Any

from fkat_core import Bridge, Run, Stage, hookimpl


class Loop:
    """Finds the steps of a plain PyTorch loop, and the phases, model and loss inside `run.steps`."""

    def __init__(self) -> None:
        self._phase_marker: Any = None
        self._paused_probes: Any = None  # those of `fkat run`, while a trainer's own bridge drives
        self._open_stages = 0

    @hookimpl(tryfirst=True)  # other plugins look for the model in this hook
    def on_stage_start(self, run: Run, stage: Stage) -> None:
        if run.bridge.trainer is not None:
            self._pause_probes()
        if run.bridge.name != Bridge.name or "torch" not in sys.modules:
            return
        if not (self._phase_marker and self._phase_marker.serves(run)):
            self._mark_phases(run)
        self._phase_marker.stage_started(stage)

    def _mark_phases(self, run: Run) -> None:
        from fkat_loop._phase_marker import PhaseMarker
        from fkat_loop._probes import probes

        is_first = self._phase_marker is None
        self._phase_marker = PhaseMarker(run)
        if probes.lasting:
            probes.listener.phase_marker = self._phase_marker  # type: ignore[attr-defined]
        else:
            probes.listener = self._phase_marker
            if is_first:
                probes.install()

    @hookimpl
    def on_stage_end(self, run: Run, stage: Stage) -> None:
        if self._phase_marker and self._phase_marker.serves(run):
            self._phase_marker.stage_ended(stage)
        self._open_stages -= 1
        if self._open_stages <= 0:
            self._resume_probes()

    @hookimpl
    def on_crash(self) -> None:
        self._resume_probes()

    @hookimpl
    def on_finish(self) -> None:
        self._resume_probes()
        if self._phase_marker:
            from fkat_loop._listener import Listener
            from fkat_loop._probes import probes

            self._phase_marker = None
            if probes.lasting:
                probes.listener.phase_marker = Listener()  # type: ignore[attr-defined]
            else:
                probes.remove()

    def _pause_probes(self) -> None:
        self._open_stages += 1
        module = sys.modules.get("fkat_loop._probes")
        if module and module.probes.lasting:
            self._paused_probes = module.probes
            self._paused_probes.uncover_steps()

    def _resume_probes(self) -> None:
        probes = self._paused_probes
        self._paused_probes = None
        self._open_stages = 0
        if probes:
            probes.cover_steps()
