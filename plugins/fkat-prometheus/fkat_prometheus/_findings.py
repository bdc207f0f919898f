"""Findings, as one group for each kind, which all ranks share."""

import re

from fkat_core import Finding, printable
from fkat_prometheus._series import Group, unlabelled

_MAX_KINDS, _MAX_LENGTH = 32, 64


class Findings:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._newest: dict[str, Group] = {}

    def add(self, finding: Finding, when: float) -> None:
        # A kind that ends in a rank or a step would make series without end.
        kind = re.sub(r"[\W_]*\d+$", "", printable(finding.kind[:_MAX_LENGTH])).strip()
        if not kind or (kind not in self._newest and len(self._newest) >= _MAX_KINDS):
            kind = "other"
        samples = unlabelled(
            fkat_finding_timestamp_seconds=when,
            fkat_finding_rank=self._rank if finding.rank is None else finding.rank,
            fkat_finding_cost_seconds=finding.cost,
        )
        self._newest[kind] = Group({"kind": kind}, samples)

    def groups(self) -> list[Group]:
        return list(self._newest.values())
