"""Finds the job's first evaluation, and notes the modes that it runs in and what it gives the model.

A script that forgets `eval()` and has no loader for validation shows it only by turning gradients off.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from fkat_audit._evidence.modes import has_dropout, is_batch_norm
from fkat_audit._evidence.origins import origins
from fkat_audit._study.calls import current_stack, users_line
from fkat_audit._study.figures import values_of
from fkat_audit._study.inputs import read_input
from fkat_audit._study.terms import LineOf
from fkat_audit._study_facts import Evaluation
from fkat_core import Run
from fkat_core.toolkit import is_capturing
from fkat_torch import patching
from fkat_torch.copies import Copies, Samples
from fkat_torch.dynamo import giving_way
from fkat_torch.models import is_training
from fkat_torch.module_calls import ModuleCalls, may_hook
from fkat_torch.objects import ByIdentity, attributes, is_a

_MOST_BLOCKS = 3000
"""After so many `no_grad` blocks we stop listening. Routine work has some in every step, at a few microseconds each."""
_MOST_TRIES = 16
_MOST_CALLS = 5000

Site = tuple[int, ...]
"""A place in the code that turns gradients off."""


class EvaluationWatch:
    """Waits for a forward pass through `first_layer` that is no part of training, and describes it."""

    def __init__(
        self,
        run: Run,
        copies: Copies,
        first_layer: Any,
        names: ByIdentity[str],
        line_of: LineOf,
        wake: Callable[[], None],
    ) -> None:
        self._run = run
        self._copies = copies
        self._first_layer = weakref.ref(first_layer)
        self._names = names
        """The names of the model's dropout and batch norm layers."""
        self._line_of = line_of
        self._wake = wake
        self._thread = threading.get_ident()
        self._seen: Evaluation | None = None
        self._site: Site | None = None
        """Where gradients were turned off for the pass that is being watched."""
        self._input: tuple[Any, ...] = ()
        self._known_sites: set[Site | None] = set()
        self._blocks = 0
        self._calls = 0
        self._tries = 0
        self._is_settled = False
        self._hook: contextlib.ExitStack | None = None
        self._listening = contextlib.ExitStack()
        self._giving_way = contextlib.ExitStack()
        if run.bridge.trainer is None and may_hook():  # a trainer announces its validations
            for block in (torch.no_grad, torch.inference_mode):
                patch = patching.wrap(block, "__enter__", self._gradients_go_off)
                self._listening.enter_context(patch)
        if may_hook():
            self._giving_way.enter_context(giving_way(self._take_off))

    @property
    def is_busy(self) -> bool:
        """Whether `training_goes_on` should be called after the next training batch."""
        return not self._is_settled and (self._seen is not None or self._hook is not None)

    def begins_at(self, layer: Any) -> bool:
        return layer is self._first_layer()

    def evaluation(self, is_over: bool) -> Evaluation | None:
        return self._seen if self._is_settled or is_over else None

    def stage_began(self) -> None:
        if not self._is_settled and self._seen is None and self._hook is None:
            self._start(site=None)

    def training_goes_on(self) -> None:
        """Called after a training batch. Accept the pass that was seen as an evaluation if the next step had none."""
        self._stop()
        if self._seen is not None and self._run.step > self._seen.step + 1:
            self._is_settled = True
            self.remove()

    def remove(self) -> None:
        self._take_off()
        self._giving_way.close()

    def _take_off(self) -> None:
        self._stop()
        self._listening.close()

    def _gradients_go_off(self, args: patching.Args, kwargs: patching.Kwargs) -> None:
        self._blocks += 1
        if threading.get_ident() != self._thread or not torch.is_grad_enabled():
            return
        if self._blocks > _MOST_BLOCKS:
            self._listening.close()
        frame = patching.caller()
        outer = frame.f_back or frame  # for a decorator, which is the same code wherever it is used
        site = (id(frame.f_code), frame.f_lasti, id(outer.f_code), outer.f_lasti)
        if self._seen is not None:
            is_every_step = site == self._site and self._run.step == self._seen.step + 1
            if is_every_step and self._run.stage == "train":
                self._seen = None
            return
        is_new = site not in self._known_sites and len(self._known_sites) < _MOST_CALLS
        if is_new and not self._is_inside_a_step():
            self._known_sites.add(site)
            self._start(site)
        elif self._run.stage == "train":  # the hook may be left from a validation of another model
            self._stop()

    def _is_inside_a_step(self) -> bool:
        """Whether the job is between a batch's arrival and its backward pass.

        False without a loader, as all of the loop would then count as that.
        """
        is_forward = self._run.stage == "train" and self._run.driver.phase == "forward"
        return is_forward and bool(origins.passes.items())

    def _start(self, site: Site | None) -> None:
        self._site = site
        if self._hook is not None or self._tries >= _MOST_TRIES or not may_hook():
            return
        self._tries += 1
        self._calls = 0
        self._hook = contextlib.ExitStack()
        calls = ModuleCalls(self._module_called)
        calls.start()
        self._hook.callback(calls.stop)
        first_layer = self._first_layer()
        if first_layer is not None and not is_training(first_layer):
            patch = patching.wrap(nn.functional, "dropout", self._dropout_called)
            self._hook.enter_context(patch)
        self._wake()

    def _stop(self) -> None:
        hook = self._hook
        self._hook = None
        if hook is not None:
            hook.close()

    def _module_called(self, module: Any, args: tuple[Any, ...]) -> None:
        self._calls += 1
        is_part_of_training = False
        if self._run.stage == "train":
            is_part_of_training = torch.is_grad_enabled() or self._site is None
        if is_part_of_training or self._calls > _MOST_CALLS or is_capturing():
            self._stop()
        elif module is self._first_layer():
            self._pass_began(module, args[0] if args else None)
        elif self._seen is not None:
            self._note(module)

    def _pass_began(self, layer: Any, given: Any) -> None:
        if self._seen is not None:
            read_input(given, self._copies, self._see_second_input)
            self._stop()
            return
        stack = current_stack()
        if any(code.co_name == "recompute_fn" for code, _ in stack):  # checkpointing repeats a training pass
            self._stop()
            return
        module_calls = [depth for depth, (code, _) in enumerate(stack) if code.co_name == "_call_impl"]
        outermost = max(module_calls, default=0)
        self._seen = Evaluation(
            step=self._run.step,
            line=self._line_of(users_line(stack[outermost:]) or users_line(stack)),
            in_training=is_training(layer),
            dropouts=[],
            batch_norms=[],
            stray_dropout_line=None,
            is_repeated=False,
            inputs=None,
        )
        self._note(layer)
        read_input(given, self._copies, self._see_input)

    def _see_input(self, samples: Samples, columns: int) -> None:
        self._input = tuple(samples[0] or ())
        if self._seen is not None and samples[0] and len(samples[0]) > columns:
            self._seen = self._seen._replace(inputs=values_of(samples[0]))

    def _see_second_input(self, samples: Samples, columns: int) -> None:
        if self._seen is not None and samples[0] and tuple(samples[0]) == self._input:
            self._seen = self._seen._replace(is_repeated=True)

    def _note(self, module: Any) -> None:
        seen = self._seen
        assert seen is not None
        if not is_training(module) or not (has_dropout(module) or is_batch_norm(module)):
            return
        name = self._names.get(module)
        if _is_being_recalibrated(module):
            self._seen = None
            self._stop()
        elif name is None:
            if is_a(module, nn.Dropout) and not seen.in_training:  # it was made in the forward pass
                line = self._line_of(users_line(current_stack()))
                self._seen = seen._replace(stray_dropout_line=line)
        elif name not in seen.dropouts + seen.batch_norms:
            names = seen.batch_norms if is_batch_norm(module) else seen.dropouts
            names.append(name)

    def _dropout_called(self, args: patching.Args, kwargs: patching.Kwargs) -> None:
        """Note an `F.dropout` that is active for lack of a `training` argument. Whoever passes one means it."""
        probability = args[1] if len(args) > 1 else kwargs.get("p", 0.5)
        is_mode_given = len(args) > 2 or "training" in kwargs
        is_left_on = not is_mode_given and type(probability) is float and probability > 0
        if is_left_on and self._seen is not None and threading.get_ident() == self._thread:
            line = self._line_of(users_line(current_stack()))
            self._seen = self._seen._replace(stray_dropout_line=line)


def _is_being_recalibrated(module: Any) -> bool:
    """Whether it is a batch norm that measures its statistics anew, as after SWA. That needs train mode."""
    momentum = attributes(module).get("momentum")
    return is_batch_norm(module) and (momentum is None or (is_a(momentum, (int, float)) and momentum == 1))
