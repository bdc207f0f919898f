"""Decides which tensors each batch reads, so that the cost stays a small share of its time."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from fkat_core import Budget
from fkat_numerics._tensors import SMALL, gradient_of
from fkat_torch.tensors import PLAIN, field, local, shard

# Costs are estimated and not timed, as a device's could only be timed by waiting for it.
_FREE_SECONDS = 100e-6
_HOST_BYTES_A_SECOND = 10e9
_DEVICE_BYTES_A_SECOND = 1e12
_SECONDS_A_SMALL_TENSOR = 1.5e-6
_SECONDS_A_TENSOR = 4e-6

_LONGEST_SHORT_VECTOR = 1024
_MAX_SAMPLED = 4


def bytes_in(tensor: Any) -> int:
    tensor = shard(tensor)
    return Tensor.numel(tensor) * Tensor.element_size(tensor)


def seconds_to_read(tensor: Any) -> float:
    tensor = shard(tensor)
    count = Tensor.numel(tensor)
    size = count * Tensor.element_size(tensor)
    if not field(tensor, "is_cpu"):
        return _SECONDS_A_TENSOR + size / _DEVICE_BYTES_A_SECOND
    overhead = _SECONDS_A_TENSOR if count > SMALL else _SECONDS_A_SMALL_TENSOR
    return overhead + size / _HOST_BYTES_A_SECOND


def allowance(batch_seconds: float, share: float) -> float:
    """The seconds that a batch may spend on reading."""
    return max(_FREE_SECONDS, batch_seconds * share)


def first_short_vector(trained: Mapping[str, Any]) -> Any:
    """The first bias or norm, or None if there is none."""
    for parameter in trained.values():
        is_plain = type(parameter) in PLAIN and not parameter.is_complex()
        if is_plain and parameter.dim() == 1 and parameter.numel() <= _LONGEST_SHORT_VECTOR:
            return parameter
    return None


class Plan:
    """Chooses the parameters that each batch reads: all or, if that costs too much, the small ones and some in turn.

    Little is lost by that. A non-finite gradient spreads to every layer before its own, and so to their biases and
    norms, and what the quick test finds is followed up by reading everything.
    """

    def __init__(self, trained: Mapping[str, Any], seconds: float) -> None:
        costs = {name: 2 * seconds_to_read(parameter) for name, parameter in trained.items()}
        self.seconds = seconds
        self.has_large_weights = sum(map(bytes_in, trained.values())) > Budget.bytes
        """The trained weights are larger than `Budget.bytes`."""
        self.always = dict(trained)
        self.in_turn: list[tuple[str, Any, float]] = []
        self._sampled: dict[str, Any] = {}
        self._credit = 0.0  # seconds saved up for those that are read in turn
        self._income = seconds  # what each batch adds to that
        self._next = 0
        if sum(costs.values()) > seconds:
            self._divide(trained, costs)

    def _divide(self, trained: Mapping[str, Any], costs: dict[str, float]) -> None:
        """The cheapest are always read, with up to two thirds of the time. The others take turns."""
        chosen = set()
        for name in sorted(costs, key=costs.__getitem__):  # among equals the first, which most gradients reach
            if self._income - costs[name] >= self.seconds / 3:
                self._income -= costs[name]
                chosen.add(name)
        covered_modules = {name.rpartition(".")[0] for name in chosen}
        self.always = {}
        for name, parameter in trained.items():
            if name in chosen:
                self.always[name] = parameter
                continue
            self.in_turn.append((name, parameter, costs[name]))
            module = name.rpartition(".")[0]
            if module not in covered_modules and len(self._sampled) < _MAX_SAMPLED:
                self._sampled[name] = parameter

    def samples(self) -> dict[str, Any]:
        """One column of the gradients of the first large modules that have no small parameter, such as embeddings."""
        found = {}
        for name, parameter in self._sampled.items():
            gradient = local(gradient_of(parameter))
            if gradient is not None:
                found[name] = gradient[:, 0] if gradient.dim() > 1 else gradient[:SMALL]
        return found

    def carry_on_from(self, earlier: "Plan") -> None:
        self._credit = earlier._credit
        self._next = earlier._next

    def take_turn(self) -> dict[str, Any]:
        """The parameters to read now. One that costs more than a batch allows waits until the time is saved up."""
        chosen = dict(self.always)
        self._credit += self._income
        for _ in self.in_turn:
            name, parameter, cost = self.in_turn[self._next % len(self.in_turn)]
            if cost > self._credit:
                break
            chosen[name] = parameter
            self._credit -= cost
            self._next += 1
        return chosen
