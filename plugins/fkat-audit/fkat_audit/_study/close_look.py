"""The close look at one forward pass of each audit: its loss functions, its structure and its inputs."""

import functools
from typing import Any

from torch import nn

from fkat_audit._evidence.inventory import Inventory
from fkat_audit._evidence.modes import has_dropout, is_batch_norm
from fkat_audit._study.calls import Calls, current_stack, users_line
from fkat_audit._study.inputs import TrainingInputs
from fkat_audit._study.loss_graph import Loss
from fkat_audit._study.terms import LineOf, describe_term, read_structure
from fkat_audit._study_facts import Inputs, LossTerm, SequenceLayer, Structure
from fkat_core.toolkit import is_capturing
from fkat_torch.copies import Copies
from fkat_torch.objects import ByIdentity, attributes, is_a


class CloseLook:
    """Describes the loss functions, the model's structure and its inputs, from a forward pass and its graph."""

    def __init__(self, copies: Copies, line_of: LineOf) -> None:
        self.is_wanted = False
        self.terms: list[LossTerm] = []
        self.mode_layers: ByIdentity[str] = ByIdentity()
        """The model's dropout and batch norm layers, with their names."""
        self._copies = copies
        self._line_of = line_of
        self._calls = Calls()
        self._training_inputs = TrainingInputs(copies)
        self._inputs: Inputs | None = None
        self._structure: Structure | None = None
        self._has_seen_backward = False
        self._examined: Calls | None = None
        self._short_lived_line: str | None = None

    @property
    def inputs(self) -> Inputs | None:
        if self._inputs is None:
            return None
        seen = self._training_inputs
        return self._inputs._replace(batches=seen.batches, are_all_the_same=seen.are_all_the_same)

    @property
    def structure(self) -> Structure | None:
        if self._structure is None:
            return None
        return self._structure._replace(short_lived_line=self._short_lived_line)

    def meet(self, inventory: Inventory) -> None:
        """Note the model's dropout and batch norm layers."""
        for name, module, _ in inventory.entries:
            if has_dropout(module) or is_batch_norm(module):
                self.mode_layers.set(module, name)

    def module_called(self, module: Any, args: tuple[Any, ...]) -> None:
        """Note a module's call in the pass that is examined. In other passes, read only the first layer's input."""
        calls = self._calls
        had_first_layer = calls.first_layer is not None
        if self.is_wanted or not had_first_layer:
            calls.note(module, args[0] if args else None)
        if args and calls.first_layer is not None and not had_first_layer and not is_capturing():
            self._training_inputs.read(args[0])

    def backward_began(self, loss: Loss) -> Any:
        """Examine the forward pass that has just ended, if one is wanted.

        Returns the model's first layer, if that has just become known.
        """
        calls = self._calls
        self._calls = Calls()
        self._look_for_short_lived_layers()
        # The hook may have missed the first forward pass, and sees none in a job that compiles.
        is_due = self.is_wanted and (calls.first_layer is not None or self._has_seen_backward)
        self._has_seen_backward = True
        if not is_due:
            return None
        self.is_wanted = False
        self._examined = calls
        if not self.terms:
            stack = current_stack()
            self.terms = [describe_term(term, calls, stack, self._line_of) for term in loss.terms]
        if loss.main_term is None:
            return None
        see_structure = functools.partial(self._see_structure, calls)
        read_structure(loss.main_term, self._copies, see_structure)
        first_layer = calls.first_layer() if calls.first_layer else None
        if first_layer is None or self._inputs is not None:
            return None
        self._inputs = Inputs(
            layer=type(first_layer).__name__,
            line=self._line_of(users_line(calls.first_stack)),
            batches=[],
            are_all_the_same=False,
            are_images=is_a(first_layer, nn.Conv2d),
        )
        return first_layer

    def _look_for_short_lived_layers(self) -> None:
        """See whether a layer of the last examined pass is gone, now that another pass has followed it."""
        if self._examined is not None:
            gone = next((stack for layer, stack in self._examined.layers if layer() is None), [])
            self._short_lived_line = self._line_of(users_line(gone))
            self._examined = None

    def _see_structure(self, calls: Calls, structure: Structure) -> None:
        modules = [module for module, _ in self.mode_layers.items()]
        dropouts = [module for module in modules if is_a(module, nn.modules.dropout._DropoutNd)]
        sequence_layer = None
        if calls.sequence_call is not None:
            kind, shape, stack = calls.sequence_call
            sequence_layer = SequenceLayer(kind, shape, self._line_of(users_line(stack)))
        self._structure = structure._replace(
            dropout=max((attributes(module)["p"] for module in dropouts), default=0.0),
            sequence_layer=sequence_layer,
            line=self._line_of(users_line(calls.layers[-1][1] if calls.layers else [])),
        )
