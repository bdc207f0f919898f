"""Writes the parameters' histories down, and knows whether they call for another look."""

from fkat_audit._checks.untrained_parameters import Verdict, judge_parameters
from fkat_audit._evidence.history import Histories
from fkat_audit._facts import ParameterTable
from fkat_audit._notebook import Notebook


class ParameterAudit:
    """Judges the parameters after each audit, so that a doubt brings the next audit forward."""

    def __init__(self, notebook: Notebook) -> None:
        self.histories = Histories()
        self._notebook = notebook
        self._table: ParameterTable | None = None
        self._verdict = Verdict(None, has_doubts=False)
        self._is_settled = False

    @property
    def has_doubts(self) -> bool:
        return self._verdict.has_doubts

    @property
    def waits_for_a_symptom(self) -> bool:
        return self._verdict.waits_for_a_symptom

    @property
    def wants_last_look(self) -> bool:
        """Whether to sample the weights once more at the end, as a change would clear a suspicion or a finding."""
        if self._is_settled:
            return False
        return self._verdict.has_doubts or self._verdict.finding is not None

    def write(self) -> None:
        table = self.histories.table(self._notebook.line)
        # Once a faulty model has been replaced, nothing can withdraw its finding.
        is_faulty = not self._is_settled and self._verdict.finding is not None
        if is_faulty and self._table and _has_lost_some(self._table, table):
            self._is_settled = True
            self._notebook.note(former_parameters=self._table)
        if not self._is_settled:
            self._verdict = judge_parameters(table, is_complete=False)
        self._table = table
        self._notebook.note(parameters=table)


def _has_lost_some(before: ParameterTable, now: ParameterTable) -> bool:
    remaining = {(parameter.name, *parameter.since) for parameter in now.parameters}
    earlier = {(parameter.name, *parameter.since) for parameter in before.parameters}
    return not earlier <= remaining
