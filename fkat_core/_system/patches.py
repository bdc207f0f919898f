"""Replacing an attribute for a while."""

import contextlib
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager

_ABSENT = object()


def patch(owner: object, name: str, value: object) -> contextlib.ExitStack:
    """Set an attribute of a module, class or object, until the result is closed or left as a `with` block.

    If the job has replaced the attribute meanwhile, its value stays. It may still call a wrapper of ours.
    """
    before = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)

    def restore() -> None:
        if vars(owner).get(name, _ABSENT) is not value:
            return
        if before is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, before)

    undo = contextlib.ExitStack()
    undo.callback(restore)
    return undo


def around_teardown(surround: Callable[[], AbstractContextManager[object]]) -> AbstractContextManager[object]:
    """While the result is open, `destroy_process_group` lets go of the default group inside `surround()`."""
    module = sys.modules.get("torch.distributed.distributed_c10d")
    if (original := getattr(module, "_update_default_pg", None)) is None:
        return contextlib.nullcontext()

    def set_default_group(group: object) -> None:
        with surround() if group is None else contextlib.nullcontext():
            original(group)

    return patch(module, "_update_default_pg", set_default_group)
