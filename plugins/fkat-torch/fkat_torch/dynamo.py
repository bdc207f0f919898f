"""Giving way to `torch.compile`, which would trace our hooks, and compile again once they had gone."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fkat_core.toolkit import never_compiled, wrap
from fkat_torch import versions

# These come before Dynamo's own callback. With a global hook, a compiled module warns and a strict export fails.
_ENTRANCES = (
    ("torch._dynamo", "optimize"),
    ("torch._dynamo.convert_frame", "get_traced_fn"),
    ("torch._dynamo.functional_export", "get_traced_fn"),
)


def has_compiled_code() -> bool:
    """Whether Dynamo has compiled any frame in this process."""
    frames = sys.modules.get("torch._dynamo.convert_frame")
    return frames is not None and bool(frames.output_codes.seen)


def would_notice_a_dispatch_mode() -> bool:
    """Whether starting a dispatch mode would make the job compile again."""
    return has_compiled_code() and versions.recompiles_for_dispatch_modes()


def has_compiled_autograd() -> bool:
    """Whether backward passes are compiled, with their hooks."""
    if "torch._dynamo.utils" not in sys.modules:
        return False
    dynamo = sys.modules["torch._dynamo"]
    return bool(dynamo.config.compiled_autograd or dynamo.utils.counters.get("compiled_autograd"))


def is_making_a_graph() -> bool:
    """Whether the job's operators run on fake tensors or are traced, and do no training."""
    keys: Any = torch._C._TorchDispatchModeKey
    return bool(torch._C._get_dispatch_mode(keys.FAKE) or torch._C._get_dispatch_mode(keys.PROXY))


@contextlib.contextmanager
def giving_way(remove_hooks: Callable[[], object]) -> Iterator[None]:
    """Inside this block, `remove_hooks` is called whenever Dynamo is about to compile or export anything."""

    @never_compiled  # a compiled step compiles its backward pass while Dynamo takes up frames
    def give_way(*_: object) -> None:
        remove_hooks()

    with contextlib.ExitStack() as undo:
        if "torch._dynamo" not in sys.modules:
            undo.enter_context(first_in(sys.meta_path, _DynamoImport(give_way)))
        else:
            start_callbacks = torch._dynamo.callback.callback_handler.start_callbacks
            undo.enter_context(first_in(start_callbacks, give_way))
            for module, name in _ENTRANCES:
                if hasattr(sys.modules.get(module), name):
                    undo.enter_context(wrap(sys.modules[module], name, give_way))
        yield


@contextlib.contextmanager
def first_in(items: Any, item: object) -> Iterator[None]:
    """Put an item at the front of a list for the length of this block. The job may change the list meanwhile."""
    try:
        items.insert(0, item)
        yield
    finally:
        if item in items:
            items.remove(item)


@contextlib.contextmanager
def running_eagerly() -> Iterator[None]:
    """Inside this block, compiled code runs as if it were not. That changes its rounding and its random numbers."""
    frames: Any = sys.modules.get("torch._dynamo.eval_frame")
    if frames is None:
        yield
        return
    stance = _EagerStance(frames._stance)
    frames._stance = stance
    try:
        yield
    finally:
        stance.pid = None  # the job may have kept it, to restore it later
        if frames._stance is stance:
            frames._stance = stance.usual


class _DynamoImport:
    """A finder of modules that finds none, and only tells when Dynamo is first wanted."""

    def __init__(self, tell: Callable[[], object]) -> None:
        self._tell = tell

    def find_spec(self, name: str, *_: object) -> None:
        if name == "torch._dynamo":
            self._tell()


class _EagerStance:
    """A stance of Dynamo's that is eager in one process, and otherwise the usual one.

    `set_stance("force_eager")` would break `torch.cond`, and outlast the block in a forked worker.
    """

    def __init__(self, usual: Any) -> None:
        self.usual = usual
        self.pid: int | None = os.getpid()

    def __getattr__(self, name: str) -> Any:
        if name == "stance" and self.pid == os.getpid() and not versions.is_compiling_a_branch():
            return "force_eager"
        return getattr(self.usual, name)
