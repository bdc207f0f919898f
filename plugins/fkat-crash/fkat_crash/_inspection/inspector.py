"""Follows batches from the start of the run. The code that examines an error is imported only once there is one."""

import contextlib
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

import attrs

from fkat_core import Crash, Process, Run
from fkat_core.toolkit import in_dataloader_workers, reraise_if_from_handler
from fkat_crash._inspection.in_worker import explain_errors

if TYPE_CHECKING:
    from fkat_torch.samples import Feed

_STALLED = "stalled batch"
_LOOKS_BEFORE_A_HANG = 12
_SPARE_DESCRIPTORS = 4


class Inspector:
    """Follows the job's batches, so that it can say what was unusual about one that raises or hangs.

    `timeout` is the shortest silence that the watcher may take for a hang.
    """

    def __init__(self, run: Run, timeout: float, keeps_batch: bool) -> None:
        self._run = run
        self._keeps_batch = keeps_batch
        self._evidence = run.evidence()
        self._undo = contextlib.ExitStack()
        self._feed: Feed | None = None
        # A job that dies for lack of descriptors would leave none with which to say so.
        self._spares = contextlib.ExitStack()
        for _ in range(_SPARE_DESCRIPTORS):
            self._spares.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        self._patience = max(timeout / _LOOKS_BEFORE_A_HANG, 0.05)
        run.every(self._patience, self._note_stalled_batch, own_thread=False)
        self.follow_loaders()

    def follow_loaders(self) -> None:
        if self._feed is None and hasattr(sys.modules.get("torch"), "compile"):
            from fkat_torch import samples

            self._feed = samples.follow(self._run, self._undo)
            self._undo.enter_context(in_dataloader_workers(explain_errors, None))

    def inspect(self, error: BaseException, crash: Crash) -> Crash | None:
        self._spares.close()
        try:
            from fkat_crash._inspection import resources

            shortage = resources.shortage(error, crash)
            if shortage:
                return attrs.evolve(crash, unusual=[shortage.sentence], ran_out_of=shortage.resource)
            if self._feed is None or crash.lost_a_peer:
                return None
            from fkat_crash._inspection import errors

            return errors.explained(crash, error, self._run, self._feed, self._keeps_batch)
        except Exception as problem:  # the rest of the crash's report matters more
            reraise_if_from_handler(problem)
            self._run.warn(f"the step that raised could not be examined: {problem!r}")
            return None

    def close(self) -> None:
        self._spares.close()
        self._undo.close()

    def _note_stalled_batch(self) -> None:
        """Record the batch of a step that stands still, since a hang is reported from outside the process."""
        now = self._run.activity()
        if self._feed is None or self._run.is_idle or self._run.seconds_still < self._patience:
            return
        fetches = [self._feed.awaited()] if now.phase == "input" else self._feed.in_use()
        fetch = fetches[0] if len(fetches) == 1 else None
        if fetch is None:
            return
        unusual = [difference.sentence for difference in self._feed.differences(fetch)]
        if now.phase == "input":
            unusual += _lack_of_files()
        place = [now.stage, now.step, now.phase]
        self._evidence.put(_STALLED, {"at": place, "samples": fetch.samples, "unusual": unusual})


def _lack_of_files() -> list[str]:
    """A sentence if open files are near their limit.

    A worker that cannot open a file loses the batch that it was sending, and the rank waits for ever.
    """
    from fkat_crash._inspection import resources

    with contextlib.suppress(OSError):
        shortage = resources.of_open_files()
        return [shortage.sentence] if shortage else []
    return []


def with_stalled_batches(processes: Sequence[Process], crashes: Sequence[Crash]) -> list[Crash]:
    """The crashes, with the samples and clues added that each stuck rank recorded at that step and phase."""
    by_rank = {process.rank: process for process in processes}
    explained = []
    for crash in crashes:
        noted = None
        if crash.stuck and crash.rank in by_rank:
            noted = by_rank[crash.rank].evidence("crash").get(_STALLED)
        if noted and noted["at"] == [crash.stage, crash.step, crash.phase]:
            new_clues = [clue for clue in noted["unusual"] if clue not in crash.unusual]
            crash = attrs.evolve(crash, samples=noted["samples"], unusual=[*crash.unusual, *new_clues])
        explained.append(crash)
    return explained
