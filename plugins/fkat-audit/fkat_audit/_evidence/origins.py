"""The lines that made the job's optimizers, schedulers, loaders and DDP wrappers, and that called `eval()`.

None of the wrapped methods is on a step's path, and the job's objects are referred to weakly.
"""

import contextlib
import dis
import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import attrs
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.utils.data import DataLoader, DistributedSampler

from fkat_core import Frame, frames_of, user_frame
from fkat_core.toolkit import reraise_if_from_handler
from fkat_torch import models, patching
from fkat_torch.copies import version
from fkat_torch.objects import ByIdentity, attributes, is_a

_WITHOUT_GRADIENTS = frozenset(["no_grad", "inference_mode"])


@attrs.define
class Origin:
    """Where and how the job made an object, or called `eval()`."""

    frame: Frame | None
    """The innermost line of the user's own code."""
    is_direct: bool
    """That line made the call itself, through decorators at most, and no library did on its behalf."""
    serial: int
    """Higher for a later call."""
    in_from_pretrained: bool = False
    is_without_gradients: bool = False
    """For `eval()`: gradients were off during the call, or as the next pass over a loader began."""
    caller_disables_gradients: bool = False
    """For `eval()`: the function that made the call uses `no_grad` or `inference_mode`."""
    is_a_statement: bool = False
    """For `eval()`: its result is dropped, which it is not in `model = Net().eval()`."""
    follows_preparation: bool = False
    """For `eval()`: an optimizer had been made by then, or the module loaded from a checkpoint."""
    was_known_to_bridge: bool = False
    """For an optimizer: the bridge has named it, in this training or an earlier one."""


@attrs.define(eq=False)
class Pass:
    """One iteration over a DataLoader."""

    frame: Frame | None
    loader: Origin | None
    """The loader itself may be gone while its iterator is still in use."""


class Origins:
    """Wraps some of torch's constructors and methods, and remembers by object where each was called."""

    def __init__(self) -> None:
        self.optimizers: ByIdentity[Origin] = ByIdentity()
        self.schedulers: ByIdentity[Origin] = ByIdentity()
        self.wrappers: ByIdentity[Origin] = ByIdentity()
        """DDP's wrappers."""
        self.loaders: ByIdentity[Origin] = ByIdentity()
        """DataLoaders and DistributedSamplers."""
        self.evals: ByIdentity[Origin] = ByIdentity()
        """The call that last put a module in eval mode."""
        self.loaded: ByIdentity[bool] = ByIdentity()
        """The modules whose weights came from a checkpoint."""
        self.passes: ByIdentity[Pass] = ByIdentity()
        """Passes over loaders, by their iterators."""
        self.listener: Callable[[str, Any, Frame | None], None] | None = None
        """Hears of each `optimizer`, `eval` and `pass`, with its object and line, and of each `load` of weights."""
        self.eval_calls = 0
        self._serial = 0
        self._last_eval: Origin | None = None  # until the next pass over a loader
        self._direct: set[Frame] = set()  # spares a script that calls eval() in every step the walk up its stack
        self._has_made_an_optimizer = False
        self._lasting = False
        self._wrapped: set[tuple[type, str]] = set()
        self._undo = contextlib.ExitStack()

    def install(self, lasting: bool = False) -> None:
        self._lasting |= lasting
        pretrained = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
        methods = (
            (torch.optim.Optimizer, "__init__", self._optimizer_made),
            (LRScheduler, "__init__", self._scheduler_made),
            (ReduceLROnPlateau, "__init__", self._scheduler_made),  # it does not call its base's
            (DistributedDataParallel, "__init__", self._wrapper_made),
            (DataLoader, "__init__", self._loader_made),
            (DistributedSampler, "__init__", self._loader_made),
            (DataLoader, "__iter__", self._pass_began),
            (torch.nn.Module, "load_state_dict", self._state_loaded),
            # Not `train`, which runs once for each submodule, and which some trainers call in every step.
            (torch.nn.Module, "eval", self._eval_called),
            (pretrained, "eval", self._eval_called),  # it does not call torch's
        )
        for owner, name, note in methods:
            if owner and name in vars(owner) and (owner, name) not in self._wrapped:
                self._wrapped.add((owner, name))
                noted = functools.partial(_take_note, note)
                patch = patching.wrap(owner, name, _call_began, noted, is_traced=name == "eval")
                self._undo.enter_context(patch)

    def remove(self) -> None:
        self.listener = None
        if not self._lasting:
            self._undo.close()
            self._wrapped.clear()

    def guess_eval_call(self, module: Any) -> None:
        """Take the current line for the `eval()` call of a module that is in eval mode as validation begins.

        That covers `train(False)`. A real call outranks this guess.
        """
        if not self.evals.get(module):
            frame = user_frame(frames_of(sys._getframe()))
            guess = Origin(frame, is_direct=False, serial=0, is_without_gradients=True)
            self.evals.set(module, guess)

    def _origin(self, made: object, caller: FrameType) -> Origin:
        # A subclass's constructor may be the user's own code too, but it is not where the object was made.
        while caller.f_back and _constructs(caller, made):
            caller = caller.f_back
        self._serial += 1
        line = Frame(caller.f_code.co_filename, caller.f_lineno, caller.f_code.co_name)
        if line not in self._direct:
            frames = frames_of(caller)
            own = user_frame(frames)
            if own != line:
                library_frames = frames[frames.index(own) + 1 :] if own else frames
                functions = {frame.function for frame in library_frames}
                return Origin(
                    own,
                    is_direct=functions == {"wrapper"},
                    serial=self._serial,
                    in_from_pretrained="from_pretrained" in functions,
                )
            self._direct.add(line)
        return Origin(
            line,
            is_direct=True,
            serial=self._serial,
            in_from_pretrained=line.function == "from_pretrained",
        )

    def _tell(self, event: str, subject: object, frame: Frame | None) -> None:
        listener = self.listener  # another thread may remove it
        if listener:
            listener(event, subject, frame)

    def _optimizer_made(
        self,
        optimizer: Any,
        was_training: bool,
        result: None,
        caller: FrameType,
    ) -> None:
        origin = self._origin(optimizer, caller)
        self.optimizers.set(optimizer, origin)
        self._has_made_an_optimizer = True
        self._tell("optimizer", optimizer, origin.frame)

    def _scheduler_made(
        self,
        scheduler: Any,
        was_training: bool,
        result: None,
        caller: FrameType,
    ) -> None:
        self.schedulers.set(scheduler, self._origin(scheduler, caller))

    def _wrapper_made(
        self,
        wrapper: Any,
        was_training: bool,
        result: None,
        caller: FrameType,
    ) -> None:
        self.wrappers.set(wrapper, self._origin(wrapper, caller))

    def _loader_made(self, loader: Any, was_training: bool, result: None, caller: FrameType) -> None:
        self.loaders.set(loader, self._origin(loader, caller))

    def _state_loaded(self, model: Any, was_training: bool, result: Any, caller: FrameType) -> None:
        self._tell("load", model, None)
        if self.loaded.get(model):  # a target network is loaded again and again
            return
        self.loaded.set(model, True)
        missing = {key.rpartition(".")[0] for key in result.missing_keys}
        for name, module, _ in models.modules_of(model):
            if name not in missing:
                self.loaded.set(module, True)

    def _pretrained_model_made(self, model: Any) -> None:
        """Note which modules `from_pretrained` has loaded. Their weights were never written to, unlike new ones."""
        for weight in models.weights_of(models.modules_of(model)):
            if not version(weight.tensor):
                self.loaded.set(weight.module, True)

    def _pass_began(self, loader: Any, was_training: bool, iterator: Any, caller: FrameType) -> None:
        begun = Pass(user_frame(frames_of(caller)), self.loaders.get(loader))
        self.passes.set(iterator, begun)
        if self._last_eval and not torch.is_grad_enabled() and not self.listener:
            self._last_eval.is_without_gradients = True
        self._last_eval = None
        self._tell("pass", loader, begun.frame)

    def _eval_called(self, module: Any, was_training: bool, result: Any, caller: FrameType) -> None:
        earlier = self.evals.get(module)
        self._last_eval = None
        if not (was_training or (earlier and earlier.in_from_pretrained)):
            return
        origin = self._origin(module, caller)
        if was_training and origin.in_from_pretrained:
            self._pretrained_model_made(module)
        # A module that `from_pretrained` put in eval mode unasked gets a new origin only if the user now asks for it.
        if not (was_training or origin.is_direct):
            return
        origin.is_without_gradients = not torch.is_grad_enabled()
        origin.caller_disables_gradients = not _WITHOUT_GRADIENTS.isdisjoint(caller.f_code.co_names)
        origin.is_a_statement = origin.is_direct and _drops_the_result(caller)
        origin.follows_preparation = self._has_made_an_optimizer or bool(self.loaded.get(module))
        self._last_eval = origin
        self.eval_calls += 1
        self.evals.set(module, origin)
        self._tell("eval", module, origin.frame)


def _constructs(frame: FrameType, made: object) -> bool:
    """Whether the frame runs one of this object's own constructors."""
    if is_a(made, torch.nn.Module):
        return False
    constructors = (vars(cls).get("__init__") for cls in type(made).__mro__)
    return any(getattr(method, "__code__", None) is frame.f_code for method in constructors)


def _drops_the_result(caller: FrameType) -> bool:
    """Whether this frame will drop the result of the call that it is making."""
    opcodes = caller.f_code.co_code[caller.f_lasti + 2 :: 2]
    following = opcodes.lstrip(b"\0")  # zeros are the interpreter's caches
    return following[:1] == bytes([dis.opmap["POP_TOP"]])


def _call_began(args: patching.Args, kwargs: patching.Kwargs) -> tuple[Any, bool]:
    """The object whose method it is, and whether that is a module in train mode."""
    return args[0], attributes(args[0]).get("training", False)


def _take_note(note: Callable[..., None], call: tuple[Any, bool], outcome: object) -> None:
    if patching.has_raised(outcome):
        return
    try:
        note(*call, outcome, patching.caller())
    except Exception as error:  # this is the job's own call, and all that is lost is a finding's line
        reraise_if_from_handler(error)


origins = Origins()
