"""The hooks. Nothing that needs torch is imported before the job has imported it."""

from __future__ import annotations

import contextlib
import sys
from typing import TYPE_CHECKING, Any

from fkat_audit._kinds import EXPLANATIONS
from fkat_core import Explanation, Finding, ProcessRecord, Run, RunFolder, Stage, hookimpl
from fkat_core.toolkit import before_teardown
from fkat_torch.ranks import has_peers

if TYPE_CHECKING:
    from fkat_audit._auditor import Auditor
    from fkat_audit._evidence.origins import Origins
    from fkat_audit._exchange import Exchange


class Audit:
    """Finds jobs that run and learn the wrong thing."""

    def __init__(self) -> None:
        self._origins: Origins | None = None
        self._exchange: Exchange | None = None
        self._auditor: Auditor | None = None  # set during training
        self._counting: Auditor | None = None  # the same, except while another stage lies inside it
        self._teardown_patch: contextlib.ExitStack | None = None
        self._eval_calls = 0  # when training ended

    @hookimpl
    def on_start(self) -> None:
        if hasattr(sys.modules.get("torch"), "compile"):
            from fkat_audit._evidence.origins import origins

            self._origins = origins
            origins.install()

    @hookimpl
    def on_stage_start(self, run: Run, stage: Stage) -> None:
        if stage != "train":
            self._counting = None
            if self._auditor:
                self._auditor.pause()
            return
        self.on_start()
        if self._origins:
            from fkat_audit._auditor import Auditor
            from fkat_audit._exchange import Exchange

            self._conclude(is_whole=False)
            self._exchange = self._exchange or Exchange(run)
            self._exchange.begin_training()
            self._auditor = Auditor(run, self._exchange)
            self._counting = self._auditor
            self._origins.listener = self._auditor.hear
            if has_peers(run) and not self._teardown_patch:
                # A plain loop's training stage lasts until exit, when the ranks' store has long been closed.
                self._teardown_patch = contextlib.ExitStack()
                patch = before_teardown(run, lambda: self._conclude(is_whole=True))
                self._teardown_patch.enter_context(patch)

    @hookimpl
    def on_batch(self, batch: Any, loss: Any) -> None:
        # All that a step pays, unless it is audited.
        auditor = self._counting
        if auditor:
            auditor.batches += 1
            if auditor.batches >= auditor.wake_at:
                auditor.after_batch(batch, loss)

    @hookimpl
    def on_stage_end(self, stage: Stage) -> None:
        if stage == "train":
            self._conclude(is_whole=True)
        elif self._auditor:
            self._counting = self._auditor
            self._auditor.resume()

    @hookimpl
    def explain_kinds(self) -> list[Explanation]:
        return EXPLANATIONS

    @hookimpl(trylast=True)  # after the plugins whose own last exchange the other ranks may still be in
    def on_finish(self) -> None:
        try:
            self._conclude(is_whole=False)
            if self._exchange and self._origins and self._origins.eval_calls > self._eval_calls:
                self._exchange.notebook.note_evaluation()
        finally:
            if self._teardown_patch:
                self._teardown_patch.close()
            if self._origins:
                self._origins.remove()

    @hookimpl
    def judge(self, record: ProcessRecord) -> list[Finding]:
        if not record.evidence:
            return []
        from fkat_audit._judge import judge_evidence

        return judge_evidence(record.evidence, record.rank, record.is_over)

    @hookimpl
    def summary_parts(self, folder: RunFolder) -> dict[str, Any]:
        from fkat_audit._summary import learning_of

        return {"learning": learning_of(folder)}

    def _conclude(self, is_whole: bool) -> None:
        """End the audit of the current training, if there is one.

        It waits for the device and the other ranks only if training `is_whole`, as after a crash neither can be relied
        on.
        """
        auditor = self._auditor
        self._auditor = None
        self._counting = None
        if auditor and self._exchange and self._origins:
            self._origins.listener = None
            is_whole = is_whole and sys.exception() is None
            self._eval_calls = self._origins.eval_calls
            auditor.remove()
            if is_whole:
                auditor.conclude()
            self._exchange.conclude(waits=is_whole)
