"""What a comparison reads of one run: its summary, and its first rank's times by step."""

from array import array
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from itertools import compress
from pathlib import Path
from typing import Any

from fkat_core import PHASES, Process, RunFolder, StepTable, summarize
from fkat_report._compare.damage import garbled_files, incomplete_files
from fkat_report._steps import Steps

STEP_PHASES: list[str] = [phase for phase in PHASES if phase not in ("checkpoint", "fkat")]
BETWEEN = "between epochs"
_STAGES = ("train", "validation", "test", "predict")

Events = list[tuple[int, float]]
"""For each event, such as a checkpoint: the number of the step that it followed, and its seconds."""


class Record:
    """One run as a comparison sees it. A step that was done again after a restart counts as it went the last time."""

    def __init__(self, folder: Path) -> None:
        self.run = RunFolder(folder)
        self.summary = summarize(self.run)
        first_rank = min(self.run.ranks, default=0)
        self.lead = [process for process in self.run.processes if process.rank == first_rank]
        """The first rank's processes, oldest first."""
        self.stage = _main_stage(self.summary)
        self.device: dict[str, Any] | None = None
        if self.stage == "train":
            self.device = self.summary.get("device")
        self.garbled = garbled_files(self.run)
        """The files whose figures cannot be true."""
        self.steps = Steps(self.stage)
        self.numbers = self.steps.numbers
        self.first_steps: set[int] = set()
        self.startup = 0.0
        """The newest process's start-up seconds, including its first step, which compiles and allocates much."""
        self.events: dict[tuple[str, str], Events] = defaultdict(list)
        """Checkpoints and other work outside steps, by part of the wall time and by the stage that recorded them.

        The stages are kept apart so that only like is measured against like.
        """
        self._evidence: dict[str, dict[str, Any]] = {}
        self._incomplete = incomplete_files(self.run)
        for process in self.lead:
            self._read(process)

    @property
    def last_step(self) -> int:
        return self.numbers[-1] if self.numbers else 0

    @property
    def all_findings(self) -> list[dict[str, Any]]:
        """The run's findings, including those that the user ignores, which are no less true."""
        return [*self.summary["findings"], *self.summary["ignored_findings"]]

    @property
    def damaged(self) -> list[str]:
        """The files that are unreadable, impossible or incomplete.

        Plugins' evidence files do not count, as no verdict rests on them once they have been judged.
        """
        unreadable = [name for name in self.run.damaged if not name.endswith(".evidence")]
        return [*unreadable, *self.garbled, *self._incomplete]

    def evidence(self, plugin: str) -> dict[str, Any]:
        """The evidence that this plugin kept in the first rank's newest process."""
        if plugin not in self._evidence:
            self._evidence[plugin] = self.lead[-1].evidence(plugin) if self.lead else {}
        return self._evidence[plugin]

    def usable_steps(self, part: slice) -> dict[int, int]:
        """By number, the indices of the steps in this part of `numbers` that can be timed."""
        indices = range(part.start, part.stop)
        rows = zip(indices, self.numbers[part], self.steps.profiled[part], strict=False)
        usable = {}
        for index, number, profiled in rows:
            if not profiled and number not in self.first_steps:
                usable[number] = index
        return usable

    def _read(self, process: Process) -> None:
        numbers = array("I")
        times = array("d")
        for table in process.steps(self.stage):
            if not numbers:
                self.first_steps.add(table[0].number)
                first_step_seconds = sum(table.column(phase)[0] for phase in STEP_PHASES)
                self.startup = process.startup_seconds + first_step_seconds
            numbers.extend(table.column("number"))
            times.extend(table.column("time"))
            self._add_steps(process, table)
        if numbers:
            self._add_other_stages(process, numbers, times)

    def _add_other_stages(
        self,
        process: Process,
        numbers: "array[int]",
        times: "array[float]",
    ) -> None:
        """Add what the process did outside the main stage to `events`, each after the step that it followed.

        `numbers` and `times` are those of the process's steps in the main stage.
        """
        for stage in (*_STAGES, "between"):
            if stage == self.stage:
                continue
            for table in process.steps(stage):
                for part, time, seconds in self._outside_steps(table):
                    steps_before = bisect_right(times, time)
                    followed = numbers[steps_before - 1] if steps_before else numbers[0] - 1
                    self.events[part, stage].append((followed, seconds))

    def _add_steps(self, process: Process, table: StepTable) -> None:
        numbers = table.column("number")
        saves = table.column("checkpoint")
        last_step = self.last_step
        for stretch in self.steps.add(process, table):
            if numbers[stretch.start] <= last_step:
                self._forget_events_from(numbers[stretch.start])
            last_step = numbers[stretch][-1]
            saved = compress(zip(numbers[stretch], saves[stretch], strict=True), saves[stretch])
            checkpoints = self.events["checkpoint", self.stage]
            checkpoints += [(number - 1, seconds) for number, seconds in saved]

    def _forget_events_from(self, number: int) -> None:
        for events in self.events.values():
            events[:] = [event for event in events if event[0] < number]
        # A checkpoint inside a step is listed after the step before it.
        inside_steps = self.events["checkpoint", self.stage]
        inside_steps[:] = [event for event in inside_steps if event[0] < number - 1]

    def _outside_steps(self, table: StepTable) -> Iterator[tuple[str, float, float]]:
        """For each record, the part of the wall time that it belongs to, when it ended, and its seconds."""
        names = ("stage", "time", "seconds", "checkpoint", "fkat", "profiled")
        rows = list(zip(*map(table.column, names), strict=True))
        plain = []
        for _, _, seconds, saving, ours, profiled in rows:
            if not profiled:
                plain.append(seconds - saving - ours)
        usual = sum(plain) / len(plain) if plain else 0.0
        for code, time, seconds, saving, ours, profiled in rows:
            stage = _STAGES[code]
            part = BETWEEN if stage == self.stage else stage
            own_seconds = usual if profiled else max(seconds - saving - ours, 0)
            yield part, time, own_seconds
            if saving:
                yield "checkpoint", time, saving


def _main_stage(summary: dict[str, Any]) -> str:
    """Training if there was any, and otherwise the stage with the most batches."""
    batches: dict[str, int] = summary["batches"]
    if summary["steps"] > 0 and "train" in batches:
        return "train"
    return max(batches, key=batches.__getitem__)
