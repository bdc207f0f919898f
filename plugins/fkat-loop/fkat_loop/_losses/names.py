"""Gives each of a job's losses a curve of its own. Most jobs have one, which is called `loss`."""

import sys
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from fkat_loop._discovery import ids_of_parameters
from fkat_torch.objects import ByIdentity, is_a
from fkat_torch.tensors import field, unobserved
from fkat_torch.variables import variables_of

_MOST_SITES = 64
Site = int | None


class Names:
    """Names the losses. Each is known by the optimizer that applies it, or else by the call site of its `backward`."""

    def __init__(self) -> None:
        self._variables: dict[Site, str] = {}
        self.start_again()

    def start_again(self) -> None:
        """Forget the names given so far, as another model's training begins."""
        self._by_optimizer: ByIdentity[str] = ByIdentity()
        self._by_site: dict[Site, str] = {}
        self._given: set[str] = set()
        self._first_optimizer: weakref.ref[Any] | None = None

    def note_variable(self, site: Site, nodes: Sequence[Any]) -> None:
        """From the first backward pass at a site, learn what the job calls that loss."""
        if site not in self._variables and len(self._variables) < _MOST_SITES:
            self._variables[site] = _variable_holding(nodes)

    def of_the_only_loss(self, optimizer: Any, sites: Sequence[Site]) -> str:
        """The name for a loss in a step that has no other."""
        name = self._by_optimizer.get(optimizer)
        if name is not None:
            return name
        if optimizer is None:
            return self._by_site.get(sites[0], "loss")
        first = self._first_optimizer() if self._first_optimizer else None
        if first is not None and _train_other_weights(first, optimizer):
            return self._by_optimizer.set(optimizer, self._new_name(sites))
        self._first_optimizer = weakref.ref(optimizer)
        self._given.add("loss")
        return self._by_optimizer.set(optimizer, "loss")

    def of_one_among_several(
        self,
        optimizer: Any,
        sites: Sequence[Site],
        taken: Sequence[str],
    ) -> str:
        """The name for a loss in a step whose other losses have `taken` those names."""
        known = (self._by_optimizer.get(optimizer), self._by_site.get(sites[0]))
        name = next((name for name in known if name is not None and name not in taken), None)
        if name is None:
            name = self._new_name(sites)
            if len(self._by_site) < _MOST_SITES:
                self._by_site.setdefault(sites[0], name)
        if optimizer is not None:
            self._by_optimizer.set(optimizer, name)
        return name

    def are_unrelated(self, sites: Sequence[Site]) -> bool:
        """Whether each site has a variable, and those have no word in common."""
        variables = [self._variables.get(site, "") for site in sites]
        return all(variables) and not _common_words(variables)

    def _new_name(self, sites: Sequence[Site]) -> str:
        """Make an unused name from the variables that hold the loss at these sites.

        `d_loss` stays as it is, `errD_real` and `errD_fake` give `loss_errD`, and the nameless are numbered.
        """
        stem = _common_words([self._variables.get(site, "") for site in sites])
        wanted = stem if "loss" in stem.lower().split("_") else f"loss_{stem}"
        name = wanted
        number = len(self._given)
        while name in ("loss", "loss_") or name in self._given:
            number += 1
            name = f"loss_{number}"
        if len(self._given) < _MOST_SITES:
            self._given.add(name)
        return name


def _common_words(variables: Sequence[str]) -> str:
    first, *others = [variable.split("_") for variable in variables]
    common = [word for word in first if word and all(word in other for other in others)]
    return "_".join(common)


def _train_other_weights(first: Any, second: Any) -> bool:
    of_first = ids_of_parameters([first])
    of_second = ids_of_parameters([second])
    return bool(of_first and of_second) and of_first.isdisjoint(of_second)


def _variable_holding(nodes: Sequence[Any]) -> str:
    """The name of a variable that holds the loss.

    It is that of the outermost call which has one, as a library passes every loss on under the same name.
    """
    wanted = {id(node) for node in nodes if node is not None}
    found = ""
    frame = sys._getframe().f_back
    with unobserved():
        while frame is not None:
            if not str(frame.f_globals.get("__name__")).startswith(("fkat_", "torch.")):
                for name, value in variables_of(frame).items():
                    if is_a(value, torch.Tensor) and id(_node_of(value)) in wanted:
                        found = name
                        break
            frame = frame.f_back
    return found


def _node_of(tensor: Any) -> Any:
    """Return a tensor's `grad_fn`, or None for a non-scalar view: asking one raises if its base changed in place."""
    if field(tensor, "_base") is not None and torch.Tensor.dim(tensor):
        return None
    return field(tensor, "grad_fn")
