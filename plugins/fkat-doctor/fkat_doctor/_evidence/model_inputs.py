"""Finds the making of batches in a loop without a DataLoader: it is the call whose result goes to a module."""

import re
import sys
import weakref
from itertools import pairwise

from fkat_core import Frame
from fkat_doctor._evidence.source_text import block_around, code_at
from fkat_doctor._evidence.stacks import CallSite
from fkat_doctor._evidence.user_code import own_frames
from fkat_torch.objects import attributes, is_a
from fkat_torch.variables import globals_of, variables_of

SYNCS_GRADIENTS = "require_backward_grad_sync"

_ASSIGNMENT = re.compile(r"\s*([\w\s,()*]+?)\s*=[^=]")
_WORD = re.compile(r"\w+")


class ModelInputs:
    """Knows which of the user's variables hold modules, and from that which calls make their inputs."""

    def __init__(self) -> None:
        self._calls_of_modules: re.Pattern[str] | None = None
        self._known: dict[tuple[Frame, str], bool] = {}
        self._has_looked = False
        self.wrappers: list[weakref.ref[object]] = []
        """The modules that are DDP's wrappers."""

    def find_modules(self) -> None:
        """Note which of the user's variables hold modules. Call it on the training thread, between two steps."""
        if self._has_looked:
            return
        self._has_looked = True
        nn = sys.modules.get("torch.nn")
        modules = {}
        for frame in own_frames(sys._getframe(1)):
            variables = globals_of(frame.f_globals) | variables_of(frame)
            for name, value in variables.items():
                if nn is not None and is_a(value, nn.Module) and name.isidentifier():
                    modules[name] = value
        if modules:
            any_name = "|".join(modules)
            self._calls_of_modules = re.compile(rf"\b(?:{any_name})\((.*)")
            self._known = {}
        wrappers = [module for module in modules.values() if SYNCS_GRADIENTS in attributes(module)]
        self.wrappers = [weakref.ref(wrapper) for wrapper in wrappers]

    def forget_modules(self) -> None:
        self._has_looked = False

    def are_made_at(self, site: CallSite) -> bool:
        if self._calls_of_modules is None or not site.is_outside_torch:
            return False
        for caller, called in pairwise(site.stack):
            call = (caller, called.function)
            if call not in self._known:
                self._known[call] = _feeds_a_module(caller, called.function, self._calls_of_modules)
            if self._known[call]:
                return True
        return False


def _feeds_a_module(caller: Frame, called: str, calls_of_modules: re.Pattern[str]) -> bool:
    """Whether the call's result is an argument of a module, in the same line or through a variable of its loop."""
    code = code_at(caller)
    loop = block_around(caller, "for", "while")
    assignment = _ASSIGNMENT.match(code)
    if loop and assignment and not calls_of_modules.search(code):
        results = set(_WORD.findall(assignment[1]))
        searched = loop.text
    else:
        results = {called}
        searched = code
    for rest_of_line in calls_of_modules.findall(searched):
        arguments = rest_of_line.partition(")")[0]
        if results.intersection(_WORD.findall(arguments)):
            return True
    return False
