"""Where an operation was called and, in the backward pass, which forward operation it belongs to."""

import functools
import os
import re
import sys
from types import FrameType
from typing import Any, NamedTuple

import torch

from fkat_core import Frame, user_frame
from fkat_numerics._records import Site

_TORCH = os.path.dirname(torch.__file__) + os.sep
_OPTIMIZERS = _TORCH + "optim/"
_TORCH_RECIPES = (
    _OPTIMIZERS,
    _TORCH + "nn/functional.py",
    _TORCH + "nn/utils/",
    _TORCH + "distributions/",
)
_OURS = re.compile(r"[/\\]fkat_\w+[/\\]")
_MAX_NODES = 200_000  # of one batch
_RENAMED = {
    "linalg_vector_norm": "norm",
    "to_copy": "a cast",
    "safe_softmax": "softmax",
    "rsub": "sub",
}
_torch: Any = torch._C


class Call(NamedTuple):
    """An operation as the user knows it, and where it was called."""

    operation: str
    site: Site
    is_derivative: bool = False


class Sites:
    """Remembers the call that made each of autograd's nodes.

    Autograd numbers its nodes as it makes them, each just before its operation reaches a dispatch mode.
    """

    def __init__(self) -> None:
        self._of_nodes: dict[int, Call] = {}
        self._of_earlier_nodes: dict[int, Call] = {}

    def note(self, operator: Any) -> None:
        number = _torch._autograd._get_sequence_nr() - 1
        if number not in self._of_nodes and len(self._of_nodes) < _MAX_NODES:
            self._of_nodes[number] = self.current(operator)

    def current(self, operator: Any) -> Call:
        node = _torch._current_autograd_node()
        site = _site(within_backward=node is not None)
        # A hook, a custom backward or a checkpoint's recomputation has a line of its own.
        if node is None or site.user or site.library:
            return Call(_name(operator), site)
        number = node._sequence_nr()
        forward = self._of_earlier_nodes.get(number) or self._of_nodes.get(number)
        if forward is None:  # it ran before the window
            return Call(_name_of_node(node), Site(), is_derivative=True)
        return forward._replace(is_derivative=True)

    def next_batch(self) -> None:
        """Begin a new batch, and forget all calls but those of the batch that has just ended.

        Those are kept because some loops' batches are known to have ended only after the next one's forward pass.
        """
        self._of_earlier_nodes = self._of_nodes
        self._of_nodes = {}


def _name_of_node(node: Any) -> str:
    """The name of a node's forward operation: `LogSoftmaxBackward0` is `log_softmax`."""
    name = re.sub(r"Backward\d*$", "", node.name())
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    return _RENAMED.get(name, name)


def _name(operator: Any) -> str:
    """The operator's name as the user knows it: `_foreach_div_` is `div`."""
    name = str(operator.overloadpacket.__name__).strip("_")
    name = re.sub(r"^(foreach|native)_|_forward$|_for_cpu$|_legit$", "", name)
    if name.startswith("scaled_dot_product"):
        return "scaled_dot_product_attention"
    return _RENAMED.get(name, name)


def _site(within_backward: bool) -> Site:
    frames: list[Frame] = []
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        if within_backward and frame.f_code.co_name == "_engine_run_backward":
            break
        frames.append(Frame(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
        frame = frame.f_back
    user = user_frame(frames[::-1])
    return Site(user, _library_frame(frames, user))


def _library_frame(frames: list[Frame], user: Frame | None) -> Frame | None:
    """The library function that made the call for the user. `frames` begins with the innermost."""
    recipe = None
    for frame in frames:
        if frame == user:
            break
        if frame.file.startswith(_TORCH_RECIPES):
            if frame.function != "wrapper" and not frame.function.startswith("_"):
                recipe = frame
        elif not _is_plumbing(frame.file):
            is_in_optimizer = recipe is not None and recipe.file.startswith(_OPTIMIZERS)
            return recipe if is_in_optimizer else frame
    return recipe


@functools.cache
def _is_plumbing(file: str) -> bool:
    is_standard = file.startswith(os.path.dirname(os.__file__)) and "-packages" not in file
    return is_standard or file.startswith(("<", _TORCH)) or bool(_OURS.search(file))
