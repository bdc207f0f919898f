"""One pass over a DataLoader: which samples each of its batches is made of, and what shape that has.

An iterator draws its indices in the training process, with workers or without. So listening there is enough, and
neither the sampler nor the dataset is touched. Of a batch, only weak references are kept.
"""

import contextlib
import operator
import sys
import time
import traceback
import weakref
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils.data import Subset

from fkat_core import Account, Frame, frames_of, user_frame
from fkat_core.toolkit import never_compiled, reraise_if_from_handler
from fkat_torch.batches import contents, form_of
from fkat_torch.indices import MOST_INDICES, as_indices, name_in_dataset
from fkat_torch.objects import attributes, is_a
from fkat_torch.shapes import Layout, UsualShapes
from fkat_torch.tensors import unobserved

if TYPE_CHECKING:
    from fkat_torch.oddities import Rows

MOST_WAITING = 260
"""The batches that may be fetched and not yet used, as for gradient accumulation."""

_Asked = tuple[Any, int | None]  # the first indices of a batch, and how many it has
_UNKNOWN: _Asked = (None, None)
_ONLY_TENSORS = {Tensor}
_shape_and_type = operator.attrgetter("shape", "dtype")
_take_back = getattr(Tensor, "_fix_weakref", None)  # for a tensor that has lived on in C++ alone
_without_function_modes = torch._C.DisableTorchFunction


class Fetch:
    """One batch, as its loader gave it or failed to."""

    __slots__ = ("_asked", "_references", "identity", "layout", "source")

    def __init__(self, source: "Pass", asked: _Asked, identity: int = 0) -> None:
        self.source = source
        """The pass over a loader that this batch is from."""
        self.layout: Layout | None = None
        """Its shapes, unless there was no time to measure them."""
        self.identity = identity
        """The `id` of the batch."""
        self._asked = asked
        self._references: list[weakref.ref[Any]] = []

    @property
    def samples(self) -> tuple[int, ...]:
        """The samples' indices in the dataset. Up to 1,024, and none for a stream or for keys that are no integers."""
        return as_indices(self._asked[0])

    def tensors(self) -> dict[str, Any]:
        """The batch's tensors that the job still holds, by the expression that gives each."""
        names = self.layout.forms if self.layout else ()
        alive = {}
        for name, reference in zip(names, self._references, strict=False):
            value = reference()
            if value is None:
                continue
            alive[name] = value
            if is_a(value, Tensor) and _take_back is not None:
                with unobserved():
                    _take_back(value)
        return alive

    def name_rows(self, rows: "Rows") -> str | None:
        """Name the samples in these rows, as in `samples 7 and 9`.

        Returns None unless the tensor has one row for each sample, and `rows` lists all the rows that it marks.
        """
        samples = self.samples
        if not rows or rows.height != len(samples) or len(rows.first) < rows.marked:
            return None
        return name_in_dataset([samples[row] for row in rows.first], self.source.subset())


class Pass:
    """Listens to one iterator of a DataLoader.

    `on_fetch` is called at its first read, and whenever it is read after another one has been. It puts two functions on
    the iterator itself, as wrapping the class's would cost each batch five times as much.
    """

    def __init__(
        self,
        iterator: Any,
        has_workers: bool,
        account: Account,
        on_fetch: Callable[["Pass"], None],
    ) -> None:
        self.iterator = weakref.ref(iterator, self._note_end)
        """A weak reference to the iterator."""
        self.line: Frame | None = user_frame(frames_of(sys._getframe()))
        """The user's line that began it."""
        self.waiting: deque[Fetch] = deque(maxlen=MOST_WAITING)
        """The batches that it has given, and that no step has used yet."""
        self.failure: tuple[int, Fetch] | None = None
        """The `id` of the last error that it has raised, and the batch that it was loading."""
        self.is_over = False
        """Its data has run out."""
        self.is_announced = False
        """`on_fetch` has been called for it, and no other pass has been read since."""
        self.has_fetched = False
        """It has been read since the job's last batch ended."""
        self.usual: UsualShapes | None = None
        """What its batches are compared with, once it is known what they are for."""
        self.is_read_ahead = False
        """Something between the loader and the step holds batches back."""
        self.is_lost = False
        """Its batches cannot be matched with steps."""
        self.is_listening = False
        """It has had its first `next`."""
        self._subset: weakref.ref[Any] | None = None
        self._has_workers = has_workers
        self._is_in_order = True
        self._account = account
        self._on_fetch = on_fetch
        # The indices of each requested batch, by the number of the workers' task. Without workers, the key is 0.
        self._asked: dict[int, _Asked] = {}
        self._dropped_at: Frame | None = None
        self._layout: Layout | None = None
        self._signature: object = None
        if has_workers:
            # Workers get their first indices while the iterator is being built.
            vars(iterator).update(_next_index=self._next_index)

    def start_listening(self) -> None:
        """Put our two functions on the iterator. Call this at its first `next`, and no sooner.

        They do not keep the iterator alive, which `iter(loader)._next_data()` would need.
        """
        stored = vars(self.iterator())
        if is_a(stored.get("_dataset"), Subset):
            self._subset = weakref.ref(stored["_dataset"])
        if self._has_workers and not stored.get("_in_order", True):
            self._is_in_order = False
            self._asked.clear()
        stored.update(_next_index=self._next_index, _next_data=self._next_data)
        self.is_listening = True

    def stop_listening(self) -> None:
        """Leave the iterator as it would have been."""
        iterator = self.iterator()
        if iterator is not None:
            vars(iterator).pop("_next_index", None)
            vars(iterator).pop("_next_data", None)

    def subset(self) -> Any:
        """Its dataset, if that is a `Subset`."""
        return self._subset() if self._subset else None

    def awaited(self) -> Fetch | None:
        """The batch that it is loading, or would give next."""
        next_task = attributes(self.iterator()).get("_rcvd_idx", 0)
        asked = self._asked.get(next_task)
        return None if asked is None else Fetch(self, asked)

    def given_to(self, pid: int) -> list[Fetch]:
        """The batches that the worker with this process id has yet to deliver."""
        stored = attributes(self.iterator())
        pids = [worker.pid for worker in stored.get("_workers", ())]
        owed = []
        for task, state in stored.get("_task_info", {}).items():
            # The state is the worker's number, followed by the batch once that has been delivered.
            if len(state) == 1 and pids[state[0]] == pid:
                owed.append(task)
        return [Fetch(self, self._asked.get(task, _UNKNOWN)) for task in owed]

    def was_left_before(self, error: BaseException) -> bool:
        """Whether its loop had ended, as by `break`. An error that ends a loop drops the iterator at its own line."""
        if self._dropped_at is None:
            return False
        stack = traceback.walk_tb(error.__traceback__)
        lines = {(frame.f_code.co_filename, line) for frame, line in stack}
        return (self._dropped_at.file, self._dropped_at.line) not in lines

    # These two run inside the job's calls, and every batch pays for them

    def _next_index(self) -> Any:
        iterator: Any = self.iterator()
        try:
            indices = type(iterator)._next_index(iterator)
        except BaseException as error:
            if error.__traceback__ is not None:
                error.__traceback__ = error.__traceback__.tb_next  # leave this frame out
            raise
        try:
            task = iterator._send_idx if self._has_workers else 0
            if not self._is_in_order:  # then nothing tells which task a batch was
                return indices
            if type(indices) is list and indices and type(indices[0]) is int:
                # A copy, as a sampler may fill the same list again.
                self._asked[task] = (indices[:MOST_INDICES], len(indices))
            else:
                self._asked[task] = _without_data(indices)
        except Exception as error:
            self._give_up(error)
        return indices

    def _next_data(self) -> Any:
        iterator: Any = self.iterator()
        if not self.is_announced:
            self._on_fetch(self)
        self.has_fetched = True
        try:
            batch = type(iterator)._next_data(iterator)
        except BaseException as error:
            if error.__traceback__ is not None:
                error.__traceback__ = error.__traceback__.tb_next  # leave this frame out
            self._note_failure(iterator, error)
            raise
        try:
            if not iterator._num_yielded:  # persistent workers serve many passes with one iterator
                self.waiting.clear()
                self.is_over = False
            task = iterator._rcvd_idx - 1 if self._has_workers else 0
            asked = self._asked.pop(task, _UNKNOWN)
            fetch = Fetch(self, asked, id(batch))
            self._measure(fetch, batch)
            self.waiting.append(fetch)
        except Exception as error:
            self._give_up(error)
        return batch

    def _measure(self, fetch: Fetch, batch: Any) -> None:
        """Record the batch's shapes in `fetch`, with weak references to its tensors.

        Most batches are a few tensors of the same shapes as last time. Only the others are walked, if there is time.
        """
        kind = type(batch)
        keys = ()
        if kind is list or kind is tuple:
            members = batch
        elif kind is dict:
            keys = batch
            members = batch.values()
        else:
            members = (batch,)
        signature = None
        if _ONLY_TENSORS.issuperset(map(type, members)):
            sample_count = fetch._asked[1]
            try:
                with _without_function_modes():
                    signature = [sample_count, *map(_shape_and_type, members), *keys]
            except RuntimeError:  # a nested tensor has no shape
                signature = None
        if signature is not None and signature == self._signature:
            fetch.layout = self._layout
            fetch._references = list(map(weakref.ref, members))
        elif self._account.has_time:
            self._walk(fetch, batch)
            if len(fetch._references) == len(members):
                self._layout = fetch.layout
                self._signature = signature

    def _walk(self, fetch: Fetch, batch: Any) -> None:
        began = time.thread_time()
        forms = {}
        references = []
        with unobserved():
            for name, value in contents(batch):
                form = form_of(value)
                if form:
                    forms[name] = form
                    references.append(weakref.ref(value))
        fetch.layout = Layout(forms, samples=fetch._asked[1])
        fetch._references = references
        self._account.spend(time.thread_time() - began)

    def _note_failure(self, iterator: Any, error: BaseException) -> None:
        if is_a(error, StopIteration):
            self.is_over = True
            return
        functions = {frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)}
        task = attributes(iterator).get("_rcvd_idx", 0)
        if self._has_workers and "_process_data" in functions:
            task -= 1  # it has been counted as received, with a worker's error in the batch's place
        self.failure = (id(error), Fetch(self, self._asked.get(task, _UNKNOWN)))

    def _note_end(self, _: object) -> None:
        with contextlib.suppress(Exception):  # Python may be shutting down
            self._dropped_at = user_frame(frames_of(sys._getframe()))

    def _give_up(self, error: Exception) -> None:
        """Stop listening to an iterator that is unlike torch's own. Nothing else would catch our error here."""
        reraise_if_from_handler(error)
        self.is_lost = True
        self._asked.clear()
        self.stop_listening()


# What the first two call is the job's, and may well be compiled.
never_compiled(Pass._next_index, callees=False)
never_compiled(Pass._next_data, callees=False)
for _method in (Fetch.__init__, Pass._measure, Pass._note_failure, Pass._note_end, Pass._give_up):
    never_compiled(_method)


@never_compiled
def _without_data(indices: Any) -> _Asked:
    """What to keep of a sampler's answer. That may be anything, even the data itself, which must not be kept."""
    if type(indices) is not list or not indices:
        return as_indices(indices), None
    if indices[0] is None:  # a stream, whose last batch may have fewer than it asks for
        return _UNKNOWN
    numpy_integer = getattr(sys.modules.get("numpy"), "integer", ())
    if is_a(indices[0], numpy_integer):
        return indices[:MOST_INDICES], len(indices)
    return as_indices(indices), len(indices)
