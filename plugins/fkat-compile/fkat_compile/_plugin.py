"""The hooks. A job that never compiles pays for one look at Dynamo's empty records each second."""

from collections.abc import Mapping
from typing import Any

from fkat_compile._kinds import EXPLANATIONS
from fkat_compile._recorder import Recorder
from fkat_core import (
    Explanation,
    Finding,
    ProcessRecord,
    Run,
    RunFolder,
    Section,
    hookimpl,
)


class Compile:
    """Says why torch.compile keeps compiling, and where its graphs break."""

    def __init__(self) -> None:
        self._recorder: Recorder | None = None

    @hookimpl
    def on_start(self, run: Run) -> None:
        recorder = Recorder(run)
        self._recorder = recorder

        def look() -> None:
            if recorder.record():
                run.judge()

        run.every(1.0, look, own_thread=False)

    @hookimpl
    def on_finish(self) -> None:
        if self._recorder:
            self._recorder.record()

    @hookimpl
    def judge(self, record: ProcessRecord) -> list[Finding]:
        if not record.evidence:
            return []
        from fkat_compile._graph_breaks import judge_breaks
        from fkat_compile._recompilations import judge_recompilations

        findings = judge_recompilations(record.evidence, record.rank)
        if record.rank == 0:  # all ranks run the same code
            findings += judge_breaks(record.evidence, record.rank)
        return findings

    @hookimpl
    def explain_kinds(self) -> list[Explanation]:
        return EXPLANATIONS

    @hookimpl
    def summary_parts(self, folder: RunFolder) -> dict[str, Any]:
        evidence = folder.ranks[min(folder.ranks)].evidence("compile")
        if not evidence:
            return {}
        from fkat_compile._summary import account_of

        return {"compilation": account_of(evidence)}

    @hookimpl
    def summary_sections(self, summary: Mapping[str, Any]) -> list[Section]:
        if "compilation" not in summary:
            return []
        from fkat_compile._summary import sections

        return sections(summary["compilation"])
