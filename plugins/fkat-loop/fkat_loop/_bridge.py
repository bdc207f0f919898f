"""What plugins may ask of a plain loop."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from fkat_core import Bridge
from fkat_torch.models import param_groups


class LoopBridge(Bridge):
    """The bridge of a plain loop. It refers to the job's objects weakly, so that `del model` still frees the memory."""

    name = "loop"
    can_stop = False
    stages_of_one_rank = ("validation", "predict")

    def __init__(
        self,
        optimizers: Callable[[], list[Any]],
        settle: Callable[[], None],
        has_left_its_loop: Callable[[], bool],
    ) -> None:
        super().__init__()
        self._live_optimizers = optimizers
        self._settle = settle
        self._has_left_its_loop = has_left_its_loop

    @property
    def model(self) -> Any:
        return None if self._model is None else self._model()

    @model.setter
    def model(self, model: Any) -> None:
        self._model = None if model is None else weakref.ref(model)

    @property  # type: ignore[misc]
    def optimizers(self) -> Sequence[Any]:
        """The job's live optimizers. Those without parameter groups, such as Keras's, are left out."""
        return [optimizer for optimizer in self._live_optimizers() if param_groups(optimizer)]

    def settle(self) -> None:
        self._settle()

    def has_left_its_loop(self) -> bool:
        return self._has_left_its_loop()
