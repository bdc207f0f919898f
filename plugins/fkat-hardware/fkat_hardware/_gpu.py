"""This rank's GPU, from torch's allocator and from NVML. It never initialises CUDA, which would break forking."""

import contextlib
from typing import Any

import attrs

from fkat_core import Process, Run
from fkat_core.toolkit import device_of, initialized_cuda, reraise_if_from_handler
from fkat_hardware import _nvml
from fkat_hardware._health import Health, recorded_xids
from fkat_hardware._peaks import Usage
from fkat_hardware._xid_listener import XidListener, logged_xids

_INDEX = "hardware/gpu_index"
# When CUDA fails, NVML has most to say, so sampling must go on after these.
_TORCH_ERRORS = (RuntimeError, AssertionError)


@attrs.define
class _SeenByTorch:
    """What torch says of this rank's device: its `position` in CUDA's numbering, its `uuid` and its metrics."""

    position: int
    is_guessed: bool = True
    uuid: str | None = None
    values: dict[str, float] = attrs.Factory(dict)


class Gpu:
    """Finds out which card this rank uses, measures it, and has its health judged."""

    def __init__(self, run: Run, use_nvml: bool, throttle_patience: float) -> None:
        self._run = run
        self._use_nvml = use_nvml
        self._throttle_patience = throttle_patience
        self._nvml: Any = None
        self._model_device: int | None = None  # CUDA's index, as `note_device` last saw it
        # Set once the job is known to use a card. One that is only guessed at is measured, and never judged.
        self._card: _nvml.Card | None = None
        self._uuid: str | None = None
        self._health: Health | None = None
        self._listener: XidListener | None = None

    def note_device(self) -> bool:
        """Note the model's device, and return whether it has changed.

        Call it on the training thread, which owns the model and has its own current device.
        """
        before = self._model_device
        self._model_device = _index_of(self._run.bridge.model)
        return self._model_device != before

    def usage(self) -> Usage | None:
        cuda = initialized_cuda()
        if not cuda:
            return None
        try:
            stats = cuda.memory_stats(self._or_guess(cuda, self._in_use()))
        except _TORCH_ERRORS as error:
            reraise_if_from_handler(error)
            return None
        return Usage(
            now=stats.get("allocated_bytes.all.current", 0),
            highest=stats.get("allocated_bytes.all.peak", 0),
        )

    def read(self) -> dict[str, float]:
        """The metrics from NVML and from torch. Where both have one, torch's counts."""
        seen = self._ask_torch()
        values = seen.values
        nvml = self._started_nvml()
        if nvml:
            with contextlib.suppress(nvml.NVMLError):
                card = self._find_card(nvml, seen)
                if card:
                    values = self._read_card(card) | values
        return values

    def _ask_torch(self) -> _SeenByTorch:
        seen = _SeenByTorch(position=self._run.local_rank)
        cuda = initialized_cuda()
        if not cuda:
            return seen
        with contextlib.suppress(*_TORCH_ERRORS):
            in_use = self._in_use()
            seen.is_guessed = in_use is None
            seen.position = self._or_guess(cuda, in_use)
            properties = cuda.get_device_properties(seen.position)
            stats = cuda.memory_stats(seen.position)
            seen.uuid = str(properties.uuid) if hasattr(properties, "uuid") else None
            seen.values = {
                "gpu_allocated_bytes": stats.get("allocated_bytes.all.current", 0),
                "gpu_reserved_bytes": stats.get("reserved_bytes.all.current", 0),
                "gpu_total_bytes": properties.total_memory,
            }
        return seen

    def _started_nvml(self) -> Any:
        """The bindings, or None if they are not wanted or there is no driver."""
        if self._use_nvml and self._run.reopened:
            self._follow_on_from_record()  # first, as NVML may not start any more
        if self._use_nvml and self._nvml is None:
            self._nvml = _nvml.start()
            self._use_nvml = self._nvml is not None
        return self._nvml

    def _find_card(self, nvml: Any, seen: _SeenByTorch) -> _nvml.Card | None:
        """The card that the job is known to use, which is followed from now on, or else a guess."""
        if self._run.reopened and self._health:
            self._card = _nvml.by_index(nvml, self._health.index)
        elif seen.uuid and not seen.is_guessed and seen.uuid != self._uuid:
            self._follow(_nvml.by_uuid(nvml, seen.uuid))
            self._uuid = seen.uuid
        if self._card:
            return self._card
        if seen.uuid:
            return _nvml.by_uuid(nvml, seen.uuid)
        return _nvml.by_position(nvml, seen.position)

    def await_xids(self) -> None:
        """Wait briefly for any Xid that is still on its way. Call it after an error."""
        if self._listener:
            self._listener.catch_up()

    def close(self) -> None:
        nvml = self._nvml
        self._nvml = None
        self._use_nvml = False
        self._stop_listening()
        if nvml:
            with contextlib.suppress(nvml.NVMLError):
                nvml.nvmlShutdown()

    def _in_use(self) -> int | None:
        return _index_of(None) if self._model_device is None else self._model_device

    def _or_guess(self, cuda: Any, index: int | None) -> int:
        if index is not None:
            return index
        return int(self._run.local_rank % max(cuda.device_count(), 1))

    def _read_card(self, card: _nvml.Card) -> dict[str, float]:
        values = card.read()
        if self._health and card.index is not None:
            self._health.judge(values)
            values["gpu_index"] = card.index
        return values

    def _follow(self, card: _nvml.Card) -> None:
        self._stop_listening()
        self._card = card
        self._health = None
        if card.index is not None:  # the faults of a MIG slice's card may be a neighbour's
            self._health = Health(self._run, card.index, self._throttle_patience)
            with contextlib.suppress(OSError):  # a full disk must not end the sampling
                folder = self._run.process_folder
                self._listener = XidListener(folder, card.index, self._health.hear_xid)

    def _follow_on_from_record(self) -> None:
        """Take over the health checks of a rank that is dead or stuck, and report the Xids that it missed.

        The rank's recorded metrics say which card it had, and what that card's counters were at the start.
        """
        process = Process(self._run.process_folder)
        index = process.latest_metrics().get(_INDEX)
        if index is None:
            return
        samples = (row.values for row in process.metrics() if row.values.get(_INDEX) == index)
        first = next(samples, {})
        start = {name.removeprefix("hardware/"): value for name, value in first.items()}
        self._health = Health(self._run, int(index), self._throttle_patience, start)
        logged = logged_xids(process.folder, is_dead=not process.is_running)
        self._health.hear_missed_xids(logged, recorded_xids(process))

    def _stop_listening(self) -> None:
        if self._listener:
            self._listener.stop()
            self._listener = None


def _index_of(model: Any) -> int | None:
    device = device_of(model)
    return device.index if device is not None and device.type == "cuda" else None
