"""Findings that are functions of the run's record alone, so that `fkat diagnose` can make them again."""

from fkat_core import Finding, ProcessRecord
from fkat_doctor._analysis.cost import has_lasted
from fkat_doctor._rules.busy_thread import busy_thread
from fkat_doctor._rules.slow_line import slow_line


def judge(record: ProcessRecord) -> list[Finding]:
    """Ranks run the same code, so a node's first speaks for all. A busy thread makes any line slow."""
    if record.process.local_rank:
        return []
    findings = busy_thread(record.evidence, record.rank) or slow_line(record.evidence, record.rank)
    return [finding for finding in findings if has_lasted(finding.cost, record.is_over)]
