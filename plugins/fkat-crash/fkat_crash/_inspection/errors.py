"""Puts together what an error's frames and its batch tell."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import torch

from fkat_core import Budget, Crash, Run
from fkat_crash._inspection import in_worker
from fkat_crash._inspection.frames import calls_of, causes_of, is_about_a_range, tensors_on_the_line
from fkat_crash._inspection.loading import clues_from_loading
from fkat_crash._inspection.modules import clues_from_modules
from fkat_torch import oddities
from fkat_torch.loading import Fetch
from fkat_torch.objects import attributes, is_a
from fkat_torch.samples import Feed
from fkat_torch.tensors import unobserved

_DEAD_WORKER = re.compile(r"DataLoader worker \(pid(?:\(s\))? (\d+)")
_LOADERS_FILES = ("data/dataloader.py", "data/_utils/fetch.py")
_RAN_OUT = "The DataLoader's pass over its data had ended. Call iter() on it again to begin the next one."
_SLACK = 0.1  # of the range of the few batches whose values were sampled, by which a healthy one may exceed it


def explained(crash: Crash, error: BaseException, run: Run, feed: Feed, keeps_batch: bool) -> Crash:
    """The crash with the samples of the batch at fault, and with what was unusual about them."""
    if "DataLoader worker" in crash.message and "Caught " not in crash.message:
        return _of_a_dead_worker(crash, feed.failed_with(error))
    if _has_loader_run_out(error):
        return attrs.evolve(crash, unusual=[_RAN_OUT])
    for cause in causes_of(error):
        failed = feed.failed_with(cause)
        clues = _clues_from_a_worker(cause) or clues_from_loading(cause)
        if failed or clues:
            return attrs.evolve(crash, samples=failed.samples if failed else (), unusual=clues)
    return _of_a_step(crash, error, run, feed, keeps_batch)


def _has_loader_run_out(error: BaseException) -> bool:
    if not is_a(error, StopIteration):
        return False
    calls = calls_of(error)
    return bool(calls) and calls[-1].place.file.endswith(_LOADERS_FILES)


def _of_a_step(
    crash: Crash,
    error: BaseException,
    run: Run,
    feed: Feed,
    keeps_batch: bool,
) -> Crash:
    """The crash with its samples and clues, for an error in the code that used a batch after it was loaded."""
    fetches = feed.in_use(error)
    only = fetches[0] if len(fetches) == 1 else None
    clues: list[str] = []
    with unobserved():
        for fetch in fetches:
            clues += _clues_from_shapes(fetch, feed, is_alone=bool(only))
        if only:
            clues += _clues_from_values(only, feed, crash.message)
        calls = calls_of(error)
        with_ranges = is_about_a_range(crash.message)
        clues += clues_from_modules(calls, run.bridge.model, only, with_ranges)
        clues += tensors_on_the_line(calls, with_ranges)
        if keeps_batch and only:
            name = f"crashes/rank{run.rank}-step{crash.step}.batch.pt"
            run.log_artifact(name, oddities.saved(_on_the_host(only).items()), to_trackers=False)
    return attrs.evolve(crash, samples=only.samples if only else (), unusual=clues)


def _of_a_dead_worker(crash: Crash, awaited: Fetch | None) -> Crash:
    """The crash with the samples that a dead DataLoader worker had yet to deliver.

    The rank may hear of the death at any moment, so the batch that it has in hand is not the one at fault.
    """
    pid = _DEAD_WORKER.search(crash.message)
    owed = awaited.source.given_to(int(pid[1])) if awaited and pid else []
    samples = [sample for fetch in owed for sample in fetch.samples]
    if not samples:
        return crash
    clue = "These samples are those that the worker had yet to deliver."
    return attrs.evolve(crash, samples=samples, unusual=[clue])


def _clues_from_a_worker(error: BaseException) -> list[str]:
    reraising = [call for call in calls_of(error) if call.is_torchs("torch._utils", "reraise")]
    if not reraising:
        return []
    wrapper = reraising[-1].variables.get("self")
    return list(attributes(wrapper).get(in_worker.ATTRIBUTE, ()))


def _clues_from_shapes(fetch: Fetch, feed: Feed, is_alone: bool) -> Iterator[str]:
    for difference in feed.differences(fetch):
        sentence = difference.sentence
        if difference.overlong:
            sentence += _who_fills_it(_on_the_host(fetch).get(difference.overlong), fetch)
        yield sentence if is_alone else f"{sentence} It is from one of several loaders."


def _who_fills_it(tensor: Any, fetch: Fetch) -> str:
    """A sentence that names the samples that make a padded batch so long, or an empty string.

    In a padded batch, all rows but the longest end in the same value.
    """
    if tensor is None or tensor.dim() < 2 or len(tensor) < 3:
        return ""
    ends = tensor[:, -1].reshape(len(tensor), -1)
    rows = oddities.rows_where(ends != ends.mode(0).values)
    samples = fetch.name_rows(rows) if 2 * rows.marked < rows.height else None
    return f" All but {samples} end in padding." if samples else ""


def _clues_from_values(fetch: Fetch, feed: Feed, message: str) -> Iterator[str]:
    """Sentences on the batch's unusual values. Many values are unusual, so only those that can cause an error count."""
    tensors = _on_the_host(fetch)
    profile = oddities.profile(tensors)
    usual = feed.usual_values or oddities.UsualBatches()
    for oddity in usual.oddities(profile):
        if oddity.is_non_finite or oddity.kind in ("huge", "ignored", "empty"):
            samples = fetch.name_rows(oddity.rows)
            yield f"{oddity.text}: {samples}." if samples else f"{oddity.text}."
    if is_about_a_range(message):
        for name, extremes in profile.ranges.items():
            if name in usual.ranges:
                known = usual.ranges[name]
                yield from _beyond_the_usual(name, tensors[name], extremes, known, fetch, message)


def _beyond_the_usual(
    name: str,
    tensor: torch.Tensor,
    extremes: Sequence[int],
    usual: tuple[int, int],
    fetch: Fetch,
    message: str,
) -> Iterator[str]:
    low, high = usual
    in_the_message = set(map(int, re.findall(r"-?\d{1,18}", message)))
    for value in dict.fromkeys(extremes):
        excess = max(low - value, value - high)
        is_telling = value in in_the_message or value < 0 <= low or excess > _SLACK * (high - low)
        if excess > 0 and is_telling:
            samples = fetch.name_rows(oddities.rows_where(tensor == value))
            where = f", in {samples}" if samples else ""
            yield f"{name} holds {value}{where}. The earlier batches that were read held {low} to {high}."


def _on_the_host(fetch: Fetch) -> dict[str, torch.Tensor]:
    """The batch's tensors that are on the host. No others are read, as their device may be what has failed."""
    tensors = oddities.readable(fetch.tensors().items(), 8 * Budget.bytes)
    return {name: tensor for name, tensor in tensors.items() if tensor.is_cpu}
