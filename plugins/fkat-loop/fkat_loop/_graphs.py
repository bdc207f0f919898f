"""Follows CUDA graphs. Captured work runs only when its graph is replayed, so a listener hears of it then."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from fkat_loop._listener import UNKNOWN_LOSS, Args, Kwargs, Listener, loss_of
from fkat_loop._optimizers import key_of
from fkat_torch.patching import has_raised

TRAINING_EVENTS = frozenset(
    {
        "backward_began",
        "scaled_update_began",
        "update_began",
        "update_ended",
    },
)
"""While a graph is being captured, these events go to its `Contents` instead of the listener."""
GRAPH_EVENTS = frozenset({"capture_ending", "capture_ended", "replay_began", "replay_ended"})


class Contents(Listener):
    """The backward pass and the updates that one graph has captured.

    It refers to them weakly, so that memory is freed as without us. A loss that the script has dropped is overwritten
    anyway.
    """

    def __init__(self) -> None:
        self.loss: weakref.ref[Any] | None = None
        self.optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.has_compiled_update = False

    def backward_began(self, args: Args, kwargs: Kwargs) -> None:
        loss = loss_of(args, kwargs)
        if loss is not None:
            self.loss = weakref.ref(loss)

    def update_ended(self, optimizer: Any, outcome: Any) -> None:
        self.optimizers[key_of(optimizer)] = optimizer

    def compiled_update_ended(self, seconds_ago: float) -> None:
        self.has_compiled_update = True


class Graphs:
    """Remembers each graph's contents, and reports them at each replay to the listener that is passed in."""

    def __init__(self, cover: Callable[[type], None]) -> None:
        self.capturing: Contents | None = None
        self._cover = cover
        self._contents: weakref.WeakKeyDictionary[Any, Contents] = weakref.WeakKeyDictionary()

    def capture(self) -> Contents:
        """Return the contents of the capture under way, and wrap `CUDAGraph`.

        The wrapping waits until now, so that a job which trains in no graph pays nothing.
        """
        self._cover(torch.cuda.CUDAGraph)
        self.capturing = self.capturing or Contents()
        return self.capturing

    def cover_known(self) -> None:
        """Probe graphs if some were captured in an earlier run of this process."""
        self.capturing = None
        if self._contents:
            self._cover(torch.cuda.CUDAGraph)

    def capture_ending(self, listener: Listener, args: Args, kwargs: Kwargs) -> Any:
        return args[0]

    def capture_ended(self, listener: Listener, graph: Any, outcome: Any) -> None:
        contents = self.capturing
        self.capturing = None
        self._contents.pop(graph, None)
        if contents and not has_raised(outcome):
            self._contents[graph] = contents

    def replay_began(self, listener: Listener, args: Args, kwargs: Kwargs) -> Any:
        contents = self._contents.get(args[0])
        if contents is None:
            return None
        backward = None
        optimizers = list(contents.optimizers.values())
        if contents.loss:
            loss = contents.loss()
            roots = (UNKNOWN_LOSS if loss is None else loss,)
            options = {"accumulate_grad": True, "is_replayed": True}
            backward = listener.backward_began((roots,), options)
        if optimizers:
            if backward is not None:
                listener.backward_ended(backward, None)
            # A whole step is like an update with a closure: its parts cannot be told apart.
            listener.update_began((optimizers[0], contents.loss), {})
        return contents, backward, optimizers

    def replay_ended(
        self,
        listener: Listener,
        token: tuple[Contents, Any, list[Any]],
        outcome: Any,
    ) -> None:
        contents, backward, optimizers = token
        if backward is not None and not optimizers:
            listener.backward_ended(backward, outcome)
        if has_raised(outcome):
            return
        for optimizer in optimizers:
            if optimizer is not optimizers[0]:
                listener.update_began((optimizer,), {})
            listener.update_ended(optimizer, None)
        if contents.has_compiled_update:
            listener.compiled_update_ended(0.0)
