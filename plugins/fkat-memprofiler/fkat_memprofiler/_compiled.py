"""Keeps our hooks away from torch.compile, which would trace them and compile again once they had gone."""

import contextlib
import re
import warnings
from collections.abc import Callable, Iterator

import torch

from fkat_torch import versions
from fkat_torch.dynamo import first_in, giving_way, has_compiled_code, is_making_a_graph

_ABOUT_GLOBAL_HOOKS = (
    "ignore",
    re.compile("Using `torch.compile.module.` when there are global"),
    UserWarning,
    None,
    0,
)


def notices_hooks() -> bool:
    """Whether the job has compiled code that would be compiled again for our hooks."""
    return has_compiled_code() and versions.recompiles_for_global_hooks()


def is_tracing() -> bool:
    """Whether the job is making a graph of a module, or transforming it, and not running it."""
    return bool(
        torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or is_making_a_graph()
        or versions.is_tracing_symbolically()
    )


@contextlib.contextmanager
def hooks_give_way(remove_hooks: Callable[[], object]) -> Iterator[None]:
    """Have the hooks removed if Dynamo is about to compile or export anything."""
    # catch_warnings would also undo the filters that the job adds.
    with giving_way(remove_hooks), first_in(warnings.filters, _ABOUT_GLOBAL_HOOKS):
        yield
