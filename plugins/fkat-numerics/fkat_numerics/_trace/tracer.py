"""Shows each operator to `Origins`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fkat_core.toolkit import is_capturing, reraise_if_from_handler
from fkat_numerics._trace.origins import Origins
from fkat_torch.dispatch import Observer
from fkat_torch.tensors import unobserved


class Tracer(Observer):
    """The dispatch mode of a window. It runs each operator unchanged, and has its inputs and results read."""

    def __init__(self, origins: Origins) -> None:
        super().__init__()
        self._origins = origins

    def observe(
        self,
        operator: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        run: Callable[[], Any],
    ) -> Any:
        if not isinstance(operator, torch._ops.OpOverload) or is_capturing():
            return run()
        if operator.is_view:
            self.hand_on(operator)
            return run()
        changed = _attempt(self._origins.before, operator, args, kwargs)
        result = run()
        if changed is not None:
            _attempt(self._origins.after, operator, args, kwargs, result, changed)
        return result

    def hand_on(self, operator: Any) -> None:
        _attempt(self._origins.sites.note, operator)


def _attempt(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call the function, and return None if it raises. A tensor that we cannot read must not fail the job."""
    try:
        with unobserved():
            return function(*arguments)
    except Exception as error:
        reraise_if_from_handler(error)
        return None
