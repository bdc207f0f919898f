"""Which windows open and close at this batch.

The training thread asks `is_due`, which compares two numbers, and does no more unless it is.
So a step on which nothing fires costs the same however many plugins there are.
"""

import itertools
import math
from collections.abc import Mapping
from typing import Any, Literal

from fkat_core._cluster.ranks import Place
from fkat_core._delivery.reporter import Reporter
from fkat_core._engine.budget import Budget
from fkat_core._engine.progress import Progress
from fkat_core._engine.selection import Verdict, terms_of
from fkat_core._engine.slot import Batch, Request, Slot
from fkat_core._plugins.manager import Plugins
from fkat_core._plugins.options import FALSE_WORDS
from fkat_core._store import layout
from fkat_core._store.writer import Writer
from fkat_core._system.accelerator import is_capturing
from fkat_core._system.processes import resident_bytes
from fkat_core._text.units import format_bytes
from fkat_core._window import Capture
from fkat_core.schedule import Tag

_MAX_REQUESTS = 16

Reason = Literal["schedule", "request", "continuous"]


class Scheduler:
    """Opens and closes the plugins' windows. Plugins that need the same resource are rivals, and take turns."""

    def __init__(
        self,
        plugins: Plugins,
        place: Place,
        progress: Progress,
        writer: Writer,
        reporter: Reporter,
        budget: Budget,
        awaits_all: bool,
    ) -> None:
        self._slots = [
            Slot(plugin, plugin.loaded.window, place, progress) for plugin in plugins.active() if plugin.loaded.window
        ]
        self._plugins = plugins
        self._budget = budget
        self._writer = writer
        self._reporter = reporter
        self._awaits_all = awaits_all
        self._progress = progress
        self._names = itertools.count(1)
        self._tags: frozenset[str] = frozenset()
        self._rejudge = False
        self._wake_serial = 0.0
        self._wake_time = 0.0

    @property
    def waits_for_tags(self) -> bool:
        return any(isinstance(term, Tag) for slot in self._slots for term in terms_of(slot.options.schedule))

    @property
    def names(self) -> list[str]:
        return [slot.plugin.name for slot in self._active_slots()]

    def set_tags(self, tags: Mapping[str, str]) -> None:
        changed = {name.casefold() for name in tags}
        switched_on = {name.casefold() for name, value in tags.items() if _is_on(value)}
        self._tags = (self._tags - changed) | switched_on
        self.rejudge()

    def rejudge(self) -> None:
        """Have every schedule asked again at the next batch. Safe in any thread."""
        self._rejudge = True
        self._wake_serial = 0

    def request(self, name: str, steps: int, hints: Mapping[str, Any], urgent: bool) -> bool:
        """Queue a window of `steps` steps. Return False if the plugin is not active or its queue is full.

        An `urgent` request is a person's, and closes the windows that are in its way. This is safe in any thread.
        """
        slot = next((slot for slot in self._active_slots() if slot.plugin.name == name), None)
        if slot is None or len(slot.requests) >= _MAX_REQUESTS:
            return False
        if steps > slot.options.max_steps:
            self._warn_of_cap(slot, f"{slot.options.max_steps} steps", "max_steps")
        slot.requests.append(Request(min(steps, slot.options.max_steps), hints, urgent))
        self.rejudge()
        return True

    def is_due(self, serial: int, now: float) -> bool:
        """Whether `before_batch` has anything to do for the batch with this serial."""
        return serial >= self._wake_serial or now >= self._wake_time

    def before_batch(self, batch: Batch) -> None:
        if is_capturing():  # a profiler that starts or stops waits for the device, which breaks the job's CUDA graph
            return
        asks_all = self._rejudge
        self._rejudge = False
        due = [slot for slot in self._active_slots() if asks_all or slot.is_due(batch)]
        for slot in due:
            slot.judge(batch, self._tags)

        # Requests go first, then whoever has waited longest. Continuous recordings fill the gaps.
        due.sort(key=lambda slot: (not slot.requests, slot.continuous, slot.last_opened))
        for slot in due:
            self._take_up_request(slot, batch)
            if slot.window is None:
                self._open_if_wanted(slot, batch)
            if slot.window or slot.owed or slot.requests or slot.continuous:
                slot.wake_serial = batch.serial + 1

        active = self._active_slots()
        self._wake_time = min((slot.wake_time for slot in active), default=math.inf)
        self._wake_serial = min((slot.wake_serial for slot in active), default=math.inf)
        if self._rejudge:  # by another thread, meanwhile
            self._wake_serial = 0

    def after_batch(self, done: Batch, following: Batch) -> None:
        for slot in self._slots:
            window = slot.window
            if window is None:
                slot.owe_if_missed(done)
                continue
            _count_batch(slot, window, done, ends_step=following.starts_step)
            if is_capturing() or not self._is_over(slot, window, following):
                continue
            self._close_for_good(slot, window)
            if slot.continuous and self._may_go_on(slot):
                self._open(slot, following, "continuous")

    def change_stage(self) -> None:
        """Close the windows, as each covers one stage. The rest of one is recorded when its stage goes on.

        A default window that has any batch is not continued, as each capture costs a start and a stop.
        Continuous recordings stay open.
        """
        for slot in self._slots:
            window = slot.window
            if window is None or window.reason == "continuous" or is_capturing():
                continue
            if window.batches and window.allowance is not None:
                self._close_for_good(slot, window)
            else:
                self._close(slot)
        self.rejudge()

    def close_all(self, interrupted: Batch | None = None) -> None:
        """Close every window. `interrupted` is the batch that a crash has cut short, which counts as part of them."""
        for slot in self._slots:
            window = slot.window
            if window:
                window.last = window.reason == "continuous"
                if interrupted and interrupted.stage == window.stage:
                    window.last_step = interrupted.step
                elif not window.batches:
                    window.last_step = window.first_step - 1
                self._close(slot, keep=bool(interrupted) or window.last)
            slot.owe_nothing()

    def _active_slots(self) -> list[Slot]:
        return [slot for slot in self._slots if slot.plugin.active]

    def _take_up_request(self, slot: Slot, batch: Batch) -> None:
        """Begin to serve the slot's oldest request, if nothing that matters more is in its way."""
        if not slot.requests or slot.request or not batch.starts_step:
            return
        if batch.stage == "validation" and self._progress.training.nth_step:
            return
        in_the_way = [other for other in [slot, *self._rivals(slot)] if other.window]
        all_give_way = all(other.continuous and not other.request for other in in_the_way)
        if not (slot.requests[0].urgent or all_give_way):
            return
        for other in in_the_way:
            self._close(other)
        slot.request = slot.requests.popleft()
        slot.owed = slot.request.steps
        slot.owed_stage = batch.stage

    def _open_if_wanted(self, slot: Slot, batch: Batch) -> None:
        is_selected = bool(slot.selected.get(batch.stage)) and not slot.capped and not slot.continuous
        is_scheduled = is_selected and (slot.fires or batch.stage in slot.interrupted)
        owes = slot.owed > 0 and slot.owed_stage == batch.stage and batch.starts_step
        if not (is_scheduled or owes or slot.continuous):
            return

        if slot.request or not slot.continuous:
            self._close_continuous_rivals(slot)
        rivals = self._rivals(slot)
        if not rivals:
            self._open(slot, batch, _reason_to_open(slot, owes))
        elif slot.continuous:
            self._writer.warn(f"{slot.plugin.name} and {rivals[0].plugin.name} cannot overlap, so they alternate.")
        elif is_selected and not slot.request and (batch.starts_step or slot.fires):
            slot.interrupted.add(batch.stage)
            slot.missing = (batch.stage, batch.batch)

    def _close_continuous_rivals(self, slot: Slot) -> None:
        for rival in self._rivals(slot):
            if rival.window and rival.window.reason == "continuous":
                self._close(rival)

    def _may_go_on(self, slot: Slot) -> bool:
        """Whether a continuous recording that was just cut may reopen at once, or must let another have its turn."""
        others = [other for other in self._slots if other is not slot]
        others_wait = any(other.continuous and not other.window for other in others)
        return not others_wait and not self._rivals(slot)

    def _rivals(self, slot: Slot) -> list[Slot]:
        """Return the other slots whose open windows use something that this one needs."""
        return [other for other in self._slots if other.window and other is not slot and other.needs & slot.needs]

    def _is_over(self, slot: Slot, window: Capture, following: Batch) -> bool:
        if not slot.plugin.active:
            return True
        growth = max(resident_bytes() - slot.rss_at_open, 0)
        is_spent = window.allowance and self._budget.is_spent(window, following.now - slot.opened_at, growth)
        if window.is_full or is_spent:
            slot.capped = True
            return True
        if following.starts_step and self._enforce_cap(slot, window, following, growth):
            return True
        if window.reason == "request":
            return slot.owed == 0
        if window.reason == "continuous":
            return slot.fires and following.starts_step
        verdict = slot.ask(following, self._tags).verdict
        return verdict is Verdict.START or (verdict is Verdict.OFF and slot.owed == 0)

    def _enforce_cap(self, slot: Slot, window: Capture, following: Batch, growth: int) -> bool:
        """Returns whether the window has reached a cap. If that cuts it short, this marks the slot and warns."""
        if window.steps >= slot.options.max_steps:
            limit = f"{slot.options.max_steps} steps"
            option = "max_steps"
        elif growth + window.size() > slot.options.max_size:
            limit = format_bytes(slot.options.max_size)
            option = "max_size"
        else:
            return False
        if self._would_go_on(slot, following):
            slot.capped = True
            self._warn_of_cap(slot, limit, option)
        return True

    def _would_go_on(self, slot: Slot, following: Batch) -> bool:
        """Whether the open window would take the following batch too, but for its cap."""
        is_still_selected = slot.ask(following, self._tags).verdict in (Verdict.INSIDE, Verdict.OPEN)
        owes_steps = bool(slot.owed)
        awaits_its_next_cut = slot.continuous and not slot.fires
        return is_still_selected or owes_steps or awaits_its_next_cut

    def _warn_of_cap(self, slot: Slot, limit: str, option: str) -> None:
        name = slot.plugin.name
        self._writer.warn(
            f"{name}: a window is capped at {limit}. FKAT_{name.upper()}_{option.upper()} raises the cap."
        )

    def _open(self, slot: Slot, batch: Batch, reason: Reason) -> None:
        window = self._new_window(slot, batch, reason)
        slot.last_opened = batch.serial
        slot.opened_at = batch.now
        slot.interrupted.discard(batch.stage)

        if not slot.plugin.is_profiler or self._admit(slot, window):
            self._announce(slot, is_open=True)
            slot.context = slot.plugin.open_window(window)
            if slot.context is not None:
                slot.window = window
                slot.rss_at_open = resident_bytes()
                self._progress.profiled = True
                return
            self._announce(slot, is_open=False)

        # It records nothing, though it may have written something at once.
        slot.owe_nothing()
        if slot.plugin.active:
            self._reporter.submit(window)
        else:
            window.remove()

    def _new_window(self, slot: Slot, batch: Batch, reason: Reason) -> Capture:
        request = slot.request if reason == "request" else None
        is_urgent = request is not None and request.urgent
        folder = self._writer.folder / layout.CAPTURES / f"{next(self._names)}"
        hints = request.hints if request else {}
        window = Capture(slot.plugin.name, batch.stage, batch.step, reason, folder, hints)
        window.output_dir = slot.options.output_dir
        window.is_awaited = is_urgent or bool(slot.plugin.loaded.given) or self._awaits_all
        if slot.plugin.is_profiler:
            window.is_asked_for = is_urgent if request else not slot.is_default
            if not window.is_asked_for and not request:
                window.allowance = self._budget.memory
        return window

    def _announce(self, slot: Slot, is_open: bool) -> None:
        """Record that a profiler's window opens or closes, so that the job is not blamed for its memory or a crash."""
        if not slot.plugin.is_profiler:
            return
        self._writer.event("window", plugin=slot.plugin.name, is_open=is_open)
        if not any(other.window for other in self._slots if other.plugin.is_profiler):
            self._plugins.call("on_profiling", is_on=is_open)

    def _admit(self, slot: Slot, window: Capture) -> bool:
        """Whether a profiler may record this window. None may if the record is full or too many reports are waiting.

        A shortage of memory or disk space skips the window, unless a person asked for it. That only gets a warning.
        """
        name = slot.plugin.name
        if window.is_asked_for:
            shortage = self._budget.shortage()
            if shortage and not slot.was_warned:
                slot.was_warned = True
                self._writer.warn(f"{name}: {shortage}, and the window that was asked for may exhaust it.")
        else:
            obstacle = self._budget.obstacle()
            if obstacle:
                asking = f"`fkat profile {name}` or FKAT_{name.upper()}_SCHEDULE asks for one"
                self._writer.warn(f"{name}: a window is skipped, as {obstacle}. {asking}.")
                return False
        return self._reporter.has_room()

    def _close_for_good(self, slot: Slot, window: Capture) -> None:
        self._close(slot)
        slot.owe_nothing()
        slot.fires = False
        if window.reason != "request":
            slot.interrupted.discard(window.stage)

    def _close(self, slot: Slot, keep: bool = False) -> None:
        window = slot.window
        context = slot.context
        slot.window = None
        slot.context = None
        assert window is not None
        assert context is not None
        slot.interrupted.add(window.stage)
        self._progress.profiled = any(other.window for other in self._slots)
        slot.plugin.guard("the end of a window", context.__exit__, None, None, None)
        self._announce(slot, is_open=False)
        if keep or window.batches:
            self._reporter.submit(window)
        else:
            window.remove()


def _is_on(tag_value: str) -> bool:
    return tag_value.strip().lower() not in ("", *FALSE_WORDS)


def _reason_to_open(slot: Slot, owes: bool) -> Reason:
    if slot.request and owes:
        return "request"
    return "continuous" if slot.continuous else "schedule"


def _count_batch(slot: Slot, window: Capture, done: Batch, ends_step: bool) -> None:
    window.batches += 1
    if done.stage in (window.stage, "train"):
        window.stage = done.stage
        window.last_step = done.step
    if ends_step:
        window.steps += 1
        if slot.request or not slot.selected.get(done.stage):
            slot.owed = max(slot.owed - 1, 0)
