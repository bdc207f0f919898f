"""`%load_ext fkat_core`: what `fkat run` is to a script, for each cell of a notebook that trains.

A cell's run ends with the cell, so the time between cells is in no run, and nothing of ours works during it.
"""

import importlib
import sys
import time
from pathlib import Path
from typing import Any

from fkat_core._cli.launch import calls_on_import
from fkat_core._plugins.settings import load_settings
from fkat_core._runtime.bridges import script_id
from fkat_core._runtime.lifetime import innermost
from fkat_core._summary import inline
from fkat_core._system import cells
from fkat_core._system.wrapping import wrap


def record_cells(shell: Any) -> None:
    if cells.recorded_since is not None:
        return
    waiting = calls_on_import(load_settings())
    boot = importlib.import_module("fkat_core._cli._boot.sitecustomize")
    recorder = _CellRecorder()
    recorder.begin()
    already_imported = [module for module in waiting if module in sys.modules]
    for module in already_imported:
        for function in waiting.pop(module):
            boot.call(function)
    sys.meta_path.insert(0, boot.CallOnImport(waiting))
    shell.events.register("pre_run_cell", recorder.begin)
    shell.events.register("post_run_cell", recorder.end)
    wrap(shell, "showtraceback", recorder.before_traceback)


class _CellRecorder:
    """Ends and shows the run that a bridge has started in a cell. One that the notebook opened by hand is left open."""

    def __init__(self) -> None:
        self._to_show: Path | None = None

    def begin(self, _: object = None) -> None:
        cells.recorded_since = time.time()
        script_id.cache_clear()

    def before_traceback(self, args: object, kwargs: object) -> None:
        """End the run before IPython formats a cell's uncaught error.

        That takes seconds, which would count as the job's, and go into an open profile.
        """
        caller = sys._getframe(2)  # beyond the wrapper's own frame
        if caller.f_code.co_name == "run_code":  # and not for an error that the cell has caught
            self._end_run(sys.exception())

    def end(self, result: Any) -> None:
        self._end_run(result and result.error_in_exec)
        folder = self._to_show
        self._to_show = None
        if folder:
            inline.show(folder)

    def _end_run(self, error: BaseException | None) -> None:
        lifetime = innermost()
        if lifetime is None or not lifetime.is_implicit:
            return
        session = lifetime.session
        if error is not None and session.progress.has_begun:
            session.driver.fail(error)
        lifetime.finish()
        # A crash leaves the bridge attached, and it would go on driving this run.
        session.progress.bridge = None
        if not (session.outcome.crash or session.progress.steps_done):
            session.writer.discard()  # the cell has only made an optimizer, say
        elif session.place.rank == 0:
            self._to_show = session.writer.run_folder
