"""Which of the job's variables is behind a growth."""

import functools
from collections.abc import Sequence

from fkat_doctor._memory.facts import Keeper
from fkat_doctor._memory.judging.growth import SHARE

_STEPS_OF_GRAPH = 2.5  # a healthy graph spans one step, but steps differ in length


def keeper_of(keepers: Sequence[Keeper], per_step: float, on_device: bool = False) -> Keeper | None:
    """The variable that explains a growth of `per_step` bytes a step, or None.

    Failing that, it is one that gathers autograd graphs, whose size is unknown.
    """
    rate = functools.partial(bytes_a_step, on_device=on_device)
    # Several may share the growth, as a metric's predictions and targets do.
    if sum(map(rate, keepers)) > SHARE * per_step:
        return max(keepers, key=rate)
    return next(filter(_gathers_graphs, keepers), None)


def bytes_a_step(keeper: Keeper, on_device: bool) -> float:
    return (keeper.added_device_bytes if on_device else keeper.added_host_bytes) / keeper.steps


def _gathers_graphs(keeper: Keeper) -> bool:
    if "tensor" in keeper.traits:
        return keeper.graph_steps > _STEPS_OF_GRAPH
    return "graphs" in keeper.traits
