"""How large the next forward pass will be, going by the nodes that autograd made in the last batch."""

import sys

_BATCHES_WATCHED = 200  # default windows come early
_BATCHES_WEIGHED = 4


class Forecast:
    def __init__(self) -> None:
        self.batches_left = _BATCHES_WATCHED
        self.nodes = self.batch_bytes = self._most = 0
        self._counts = 0, 0

    def start(self) -> None:
        self._counts, self._most = _counts(), 0

    def end_phase(self) -> None:
        (nodes_before, graphs_before), (nodes, graphs) = self._counts, _counts()
        self._counts = nodes, graphs
        if graphs == graphs_before:  # compiling traces the model several times over
            self._most = max(self._most, nodes - nodes_before)

    def end_batch(self, batch: object) -> None:
        if self.batches_left > _BATCHES_WATCHED - _BATCHES_WEIGHED:
            self.batch_bytes = max(self.batch_bytes, _size(batch))
        self.end_phase()
        self.batches_left -= 1
        self.nodes, self._most = self._most or self.nodes, 0  # a batch of validation makes none


def _size(batch: object) -> int:
    """The bytes of its dense tensors."""
    if "torch.profiler" not in sys.modules:
        return 0
    from fkat_torch.batches import contents
    from fkat_torch.tensors import local, unobserved

    with unobserved():
        tensors = [local(value) for _, value in contents(batch)]
        return sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors if tensor is not None)


def _counts() -> tuple[int, int]:
    """Of this thread's autograd nodes and of compiled graphs, so far."""
    autograd = sys.modules.get("torch._C._autograd")
    statistics = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {}).get("stats", {})
    return autograd._get_sequence_nr() if autograd else 0, statistics.get("unique_graphs", 0)
