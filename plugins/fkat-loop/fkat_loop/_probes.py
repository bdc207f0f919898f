"""The places in torch that tell a listener what a loop is doing, unseen by torch.compile and by tracebacks."""

import contextlib
import functools
import sys
import types
from typing import Any

import torch
from torch._C._dynamo import eval_frame
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data import dataloader

from fkat_core.toolkit import is_capturing, never_compiled
from fkat_loop._graphs import GRAPH_EVENTS, TRAINING_EVENTS, Graphs
from fkat_loop._libraries import PLACES
from fkat_loop._listener import Listener
from fkat_loop._losses.validation import LOSS_FUNCTIONS
from fkat_loop._tripwire import Tripwire
from fkat_torch.patching import wrap, wrap_operator

_set_eval_frame = eval_frame.set_eval_frame

# Only the decorated function is kept from the compiler. What it calls is the job's, and may well be compiled.
_never_compiled = functools.partial(never_compiled, callees=False)


class Probes:
    """Puts wrappers and hooks into torch and its libraries, and takes them out. To cover a place is to wrap it."""

    def __init__(self) -> None:
        self.listener = Listener()
        self.lasting = False
        """The probes stay for the life of the process, as under `fkat run`."""
        self.compiled_update = False
        """An optimizer has stepped in compiled code. Such code can set this flag, but cannot call us."""
        self.wants_losses = False
        """The listener is to hear of loss functions."""
        self.tripwire = Tripwire()
        self.graphs = Graphs(self._cover_graphs)
        self._undo = contextlib.ExitStack()
        self._covered: set[tuple[object, str]] = set()
        self._on_step_path: contextlib.ExitStack | None = None
        self._covers_loss_functions = False

    def install(self, lasting: bool = False) -> None:
        self.lasting = lasting
        self.cover_steps()
        self.cover_libraries()
        self.graphs.cover_known()
        if lasting:
            self._surround(dataloader.DataLoader, "__iter__", "pass_began", "pass_ready")
            self._surround(torch.optim.Optimizer, "__init__", "optimizer_began", "optimizer_made")
            self._surround(
                torch.amp.GradScaler,
                "step",
                "scaled_update_began",
                "scaled_update_ended",
                is_traced=True,
            )

    def cover_steps(self) -> None:
        if self._on_step_path:
            return
        undo = contextlib.ExitStack()
        self._on_step_path = undo
        # Not `backward` itself, which Dynamo and tensor subclasses know by its identity.
        self._surround(
            torch.autograd,
            "_engine_run_backward",
            "backward_began",
            "backward_ended",
            undo,
        )
        self._cover_scalers(torch.amp.GradScaler, undo)
        undo.enter_context(wrap(torch.amp.GradScaler, "__init__", self._scaler_is_made))
        undo.callback(register_optimizer_step_pre_hook(_before_update).remove)
        undo.callback(register_optimizer_step_post_hook(_after_update).remove)
        if self.lasting:
            iterator_class = dataloader._BaseDataLoaderIter
            self._surround(iterator_class, "__next__", "fetch_began", "fetch_ended", undo)
            # The Hugging Face Trainer calls it on every module in every step.
            self._surround(
                torch.nn.Module,
                "train",
                "mode_changing",
                "mode_changed",
                undo,
                is_traced=True,
            )

    def uncover_steps(self) -> None:
        undo = self._on_step_path
        self._on_step_path = None
        if undo:
            undo.close()

    def cover_loss_functions(self) -> None:
        """Wrap torch's loss functions. This is put off until a job evaluates, so one that never does pays nothing."""
        undo = self._on_step_path
        if undo is None or self._covers_loss_functions:
            return
        self._covers_loss_functions = True
        undo.callback(setattr, self, "_covers_loss_functions", False)
        for function in LOSS_FUNCTIONS:
            began = functools.partial(_loss_function_began, function)
            ended = functools.partial(_tell, "loss_function_ended")
            undo.enter_context(wrap_operator(function.owner, function.operator, began, ended))

    def cover_libraries(self) -> None:
        for module, path, before, after, is_traced in PLACES:
            *classes, name = path.split(".")
            owner: object = sys.modules.get(module)
            for class_name in classes:
                owner = getattr(owner, class_name, None)
            if owner is not None and hasattr(owner, name):
                is_a_function = type(getattr(owner, name)) is types.FunctionType
                self._surround(owner, name, before, after, is_traced=is_traced and is_a_function)

    def cover_handovers(self) -> None:
        """Wrap `Queue.get` and `Future.result`, where the loop waits for input if another thread reads its loader."""
        import queue
        from concurrent.futures import Future

        self._surround(queue.Queue, "get", "handover_began", "handover_ended")
        self._surround(Future, "result", "handover_began", "handover_ended")

    def announce_end(self) -> None:
        _tell("run_ending", (), {})

    def remove(self) -> None:
        self.uncover_steps()
        self._undo.close()
        self.listener = Listener()

    def _scaler_is_made(self, args: Any, kwargs: Any) -> None:
        if self._on_step_path:
            self._cover_scalers(torch.amp.GradScaler, self._on_step_path)

    def _cover_scalers(self, scaler_class: type[object], undo: contextlib.ExitStack) -> None:
        """Wrap `scale` in this class and in each subclass that has its own, as `ShardedGradScaler` does."""
        if type(vars(scaler_class).get("scale")) is types.FunctionType:
            self._surround(
                scaler_class,
                "scale",
                "scaling_began",
                "scaling_ended",
                undo,
                is_traced=True,
            )
        for subclass in scaler_class.__subclasses__():
            self._cover_scalers(subclass, undo)

    def _cover_graphs(self, graph_class: type) -> None:
        self._surround(graph_class, "capture_end", "capture_ending", "capture_ended")
        self._surround(graph_class, "replay", "replay_began", "replay_ended")

    def _surround(
        self,
        owner: object,
        name: str,
        before: str,
        after: str,
        undo: contextlib.ExitStack | None = None,
        is_traced: bool = False,
    ) -> None:
        """Wrap `owner.name` once, so that the listener gets the events `before` and `after` around each call."""
        if (owner, name) in self._covered:
            return
        undo = undo or self._undo
        began = functools.partial(_tell, before)
        ended = functools.partial(_tell, after)
        in_a_graph = _note_compiled_update if after == "library_update_ended" else lambda: None
        wrapper = wrap(owner, name, began, ended, is_traced=is_traced, when_traced=in_a_graph)
        undo.enter_context(wrapper)
        self._covered.add((owner, name))
        undo.callback(self._covered.remove, (owner, name))


@_never_compiled
def _before_update(optimizer: Any, args: Any, kwargs: Any) -> None:
    if not is_compiling():
        _tell("update_began", args, kwargs)


@_never_compiled
def _after_update(optimizer: Any, args: Any, kwargs: Any) -> None:
    if not is_compiling():
        _tell("update_ended", optimizer, None)
    else:
        _note_compiled_update()


@_never_compiled
def _note_compiled_update() -> None:
    if is_dynamo_compiling():
        probes.compiled_update = True
        probes.tripwire.wire = None


@_never_compiled
def _loss_function_began(function: object, args: Any, kwargs: Any) -> Any:
    return (function, args) if probes.wants_losses else None


@_never_compiled
def _tell(event: str, first: object, second: object) -> Any:
    """Pass an event to whoever is to hear it, with the compiler off. A listener that fails is replaced."""
    compiler = _set_eval_frame(None)
    listener = probes.listener
    try:
        if probes.compiled_update:
            probes.compiled_update = False
            seconds_ago = probes.tripwire.reset()
            (probes.graphs.capturing or listener).compiled_update_ended(seconds_ago)
        if event in TRAINING_EVENTS and is_capturing():
            return getattr(probes.graphs.capture(), event)(first, second)
        if event in GRAPH_EVENTS:
            return getattr(probes.graphs, event)(listener, first, second)
        return getattr(listener, event)(first, second)
    except Exception as error:
        listener.failed(error)
        probes.listener = Listener()
        return None
    finally:
        _set_eval_frame(compiler)


probes = Probes()
