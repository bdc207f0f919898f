"""The findings that one process has made, kept in step with its journal."""

from collections.abc import Iterable

import attrs

from fkat_core._events import Finding
from fkat_core._store.events import from_event, latest_of
from fkat_core._store.process import Process
from fkat_core._store.writer import Writer
from fkat_core._text.ignoring import is_ignored
from fkat_core._text.messages import name_trial, say
from fkat_core._text.secrets import redact_value

Identity = tuple[object, ...]


class Findings:
    """One process's findings. Each is shown when first made and when first withdrawn, unless the `rules` ignore it."""

    def __init__(self, writer: Writer, rank: int, rules: Iterable[str]) -> None:
        self.rules = tuple(rules)
        self._writer = writer
        self._rank = rank
        self._standing: dict[Identity, Finding] = {}
        self._ignored: dict[Identity, Finding] = {}
        self._shown: set[Identity] = set()
        self._shown_as_withdrawn: set[Identity] = set()

    def restore(self, process: Process) -> None:
        self.rules += process.ignore_rules
        self._standing = latest_of(process.findings)
        self._ignored = latest_of(process.ignored_findings)
        self._shown = set(self._standing)

    def standing(self) -> list[Finding]:
        """The findings that are neither withdrawn nor ignored, with secrets hidden as in the journal."""
        findings = list(self._standing.values())
        return [from_event(Finding, fields_of(finding)) for finding in findings]

    def add(self, finding: Finding, world_size: int, judge: str | None = None) -> None:
        """Record a finding, and show it if it is new and not ignored.

        If a plugin's `judge` hook has returned the finding, `judge` is that plugin's name.
        """
        if is_ignored(self.rules, finding.kind, finding.location, finding.source):
            # A finding with a key may have moved to a line that is ignored.
            self._withdraw_aloud(finding)
            self._ignored[finding.identity] = finding
            self._writer.event("ignored", **fields_of(finding), judge=judge)
            return
        self._withdraw_silently(finding)
        self._standing[finding.identity] = finding
        self._writer.event("finding", **fields_of(finding), judge=judge)
        if finding.identity not in self._shown:
            self._shown.add(finding.identity)
            self._show(finding, world_size)

    def withdraw(self, finding: Finding) -> None:
        self._withdraw_silently(finding)
        self._withdraw_aloud(finding)

    def _show(self, finding: Finding, world_size: int) -> None:
        text = finding.message
        rank = self._rank if finding.rank is None else finding.rank
        if world_size > 1 and not text.startswith(f"Rank {rank} "):
            text = f"Rank {rank}: {text}"

        places = []
        if finding.location:
            places.append(finding.location)
        if finding.trial:
            places.append(name_trial(finding.trial, finding.trial_step))
        if places:
            text += f" ({'; '.join(places)})"
        say(f"{text}  [{finding.kind}]")

    def _withdraw_silently(self, finding: Finding) -> None:
        """Withdraw a finding that was ignored, and of which no sink has heard."""
        ignored = self._ignored.pop(finding.identity, None)
        if ignored:
            self._writer.event("withdrawn", **fields_of(ignored), was_ignored=True)

    def _withdraw_aloud(self, finding: Finding) -> None:
        standing = self._standing.pop(finding.identity, None)
        if standing is None:
            return
        self._writer.event("withdrawn", **fields_of(standing))
        if finding.identity not in self._shown_as_withdrawn:
            self._shown_as_withdrawn.add(finding.identity)
            say(f"withdrawn: {standing.message}")


def fields_of(finding: Finding) -> dict[str, object]:
    """The finding as the journal has it, which is without secrets."""
    return {name: redact_value(value) for name, value in attrs.asdict(finding).items()}
