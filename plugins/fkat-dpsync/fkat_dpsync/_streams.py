"""Finds where a device waits for other ranks. Its host does not wait there, but only queues the wait.

A stream is held up by other ranks in two ways: a collective runs on it, or it is ordered after a stream that runs one.
FSDP, DeepSpeed and Megatron all come down to these, so none needs to be known by its own functions.
"""

import sys
from typing import Any

import torch
import torch.distributed as dist

from fkat_dpsync._marks import Marks
from fkat_torch.patching import Args, Kwargs, wrap

_MOST_EVENTS = 10_000
# How the names of ProcessGroup's collective methods begin.
_COLLECTIVES = (
    "all",
    "_allgather",
    "reduce",
    "_reduce",
    "broadcast",
    "gather",
    "scatter",
    "send",
    "recv",
    "barrier",
    "_end_coalescing",
)


class Streams:
    """Knows which of a device's streams carry collectives, so that a wait for one counts as a wait for other ranks."""

    def __init__(self, device: Any) -> None:
        self._device = device
        self._module = torch.get_device_module(device)
        # The streams that have run a collective, or waited for NCCL's own.
        self._carriers: set[Any] = set()
        # Which of those each event was recorded on, by the event's id. Recording sets it right if an id is used again.
        # A weak reference will not do: from torch 2.10 to 2.12, one to an event that is freed points at freed memory.
        self._sources: dict[int, Any] = {}

    def mark(self, marks: Marks) -> None:
        # With NCCL, a blocking collective runs on the current stream and has no `Work` to wait for.
        collectives = [name for name in vars(dist.ProcessGroup) if name.startswith(_COLLECTIVES)]
        for name in collectives:
            marks.count_as_wait(dist.ProcessGroup, name, self.note_collective, in_subclasses=False)

        marks.undo.enter_context(wrap(self._module.Event, "record", self._note_source))
        # `wait_event` and `wait_stream` call this too.
        marks.count_as_wait(self._module.Event, "wait", self._holds_up_current)

        # While the host waits for a collective's stream, the current one runs dry.
        marks.count_as_wait(self._module.Event, "synchronize", self._is_from_other_carrier)
        marks.count_as_wait(self._module.Stream, "synchronize", self._is_other_carrier)
        # A wait for all streams does that too. Only DeepSpeed's is wrapped, as Dynamo knows torch's by its identity.
        deepspeed = sys.modules.get("deepspeed.accelerator")
        if deepspeed:
            accelerator_class = type(deepspeed.get_accelerator())
            marks.count_as_wait(accelerator_class, "synchronize", self._has_other_carrier)

    def note_collective(self, *_: Any, **__: Any) -> bool:
        self._carriers.add(self._current())
        return True

    def _current(self) -> Any:
        # In a forked child, such as a DataLoader's worker, asking would raise.
        return self._module.current_stream(self._device) if self._module.is_initialized() else None

    def _is_other_carrier(self, stream: Any) -> bool:
        """Whether the stream carries collectives and is not the current one.

        A wait for any other stream, such as a prefetcher's, is for this rank's own work.
        """
        return stream in self._carriers and stream != self._current()

    def _has_other_carrier(self, *_: Any, **__: Any) -> bool:
        return bool(self._carriers - {self._current()})

    def _holds_up_current(self, event: Any, stream: Any = None) -> bool:
        return self._is_from_other_carrier(event) and (stream is None or stream == self._current())

    def _is_from_other_carrier(self, event: Any) -> bool:
        return self._is_other_carrier(self._sources.get(id(event)))

    def _note_source(self, args: Args, kwargs: Kwargs) -> None:
        event = args[0]
        stream = args[1] if len(args) > 1 else kwargs.get("stream")
        source = self._current() if stream is None else stream
        self._sources.pop(id(event), None)
        if source in self._carriers:
            self._sources[id(event)] = source
        if len(self._sources) > _MOST_EVENTS:
            newer_half = list(self._sources.items())[_MOST_EVENTS // 2 :]
            self._sources = dict(newer_half)
