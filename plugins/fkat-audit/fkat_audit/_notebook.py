"""Takes facts from the training thread at no cost, and puts them into the run folder from another."""

from typing import Any

import attrs

from fkat_audit import _storage
from fkat_audit._facts import Training
from fkat_audit._judge import reported_findings
from fkat_core import Frame, Run

_MAX_LINES = 500
_MAX_EARLIER_FINDINGS = 1000


class Notebook:
    """Collects the facts of the current training, and saves them as the audit's evidence."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._evidence = run.evidence()
        self._facts: dict[str, Any] = {}
        self._frames: dict[str, Frame] = {}
        self._sources: dict[str, list[str]] = {}
        self._saved: dict[str, Training] = {}
        self._earlier: dict[tuple[int, str | None], dict[str, Any]] = {}
        self._trainings = 0
        self._has_news = False

    def begin_training(self, speaks_for_itself: bool) -> None:
        self._trainings += 1
        oldest = self._saved.pop(_storage.key_of(self._trainings), None)
        if oldest:
            self._keep_findings_of(oldest)
        self._facts = {"number": self._trainings, "trial": self._run.trials.number}
        self.note(speaks_for_itself=speaks_for_itself)

    def note(self, **facts: object) -> None:
        """Replace these fields of the current `Training`. The values must not be changed afterwards."""
        self._facts.update(facts)
        self._has_news = True

    def note_evaluation(self) -> None:
        """Note an evaluation that has come after the training's end."""
        study = self._facts.get("study")
        if study is not None:
            self.note(study=study._replace(is_evaluated=True))
            self.save()

    def line(self, frame: Frame | None) -> str | None:
        """Return a frame's location, such as `train.py:41`. Its source text is read later, as that opens a file."""
        if frame is None:
            return None
        location = frame.location
        if len(self._frames) < _MAX_LINES:
            self._frames[location] = frame
        return location

    def add_lines(self, lines: list[list[str]]) -> None:
        """Add another rank's lines, each with its function and its text."""
        self._sources |= {line[0]: line for line in lines}

    @property
    def training(self) -> Training:
        for location, frame in list(self._frames.items()):
            if location not in self._sources:
                self._sources[location] = [location, frame.function, frame.source]
        return Training(**self._facts, lines=list(self._sources.values()))

    def save(self) -> None:
        """If anything is new, write it down and have it judged."""
        if not self._has_news:
            return
        self._has_news = False
        training = self.training
        key = _storage.key_of(training.number)
        if self._saved.get(key) != training:
            self._saved[key] = training
            self._evidence.put(key, _storage.as_data(training))
            self._run.judge()

    def _keep_findings_of(self, training: Training) -> None:
        for finding in reported_findings(training, self._run.rank):
            if len(self._earlier) < _MAX_EARLIER_FINDINGS:
                self._earlier.setdefault((training.trial, finding.key), attrs.asdict(finding))
        kept = [[trial, fields] for (trial, _), fields in self._earlier.items()]
        self._evidence.put(_storage.EARLIER_FINDINGS, kept)
