"""Whether an evaluation builds autograd's graph for nothing, which keeps a whole batch's activations at once."""

import contextlib
import sys
from itertools import pairwise

from fkat_core import Run, Stage
from fkat_doctor._memory.judging.growth import SHARE

_BATCHES = 3
"""How many batches are looked at, at the start of each stage."""


class UnusedGraphs:
    """Finds the stages that build graphs and make no backward pass. It runs on the training thread.

    Autograd numbers its nodes, so its count tells how many a batch has made.
    A custom Function is counted even under `no_grad`, which is why the count is compared with a training batch's.
    """

    def __init__(self, run: Run) -> None:
        self.stages: set[str] = set()
        """The stages that built such graphs when they last ran."""
        self._run = run
        self._stage: Stage | None = None
        self._counts: list[int] = []
        self._nodes_in_training = 0
        self._stages_without_graphs: set[Stage] = set()
        self._listens_for_backward = False
        self._has_seen_backward = False
        self._watching = contextlib.ExitStack()

    def stage_starts(self, stage: Stage) -> None:
        self.close()
        autograd = sys.modules.get("torch.autograd")
        if autograd is None:
            return
        self._stage = stage
        self._counts = [autograd._get_sequence_nr()]
        self._has_seen_backward = False
        self._watching.callback(self._run.watch_batches(self._batch_ended))
        if stage != "train" and stage not in self._stages_without_graphs:
            self._listen_for_backward()

    def close(self) -> None:
        self._watching.close()
        self._listens_for_backward = False

    def _listen_for_backward(self) -> None:
        """Patch torch to notice backward passes. That costs as much as a small validation, so it is done sparingly.

        A stage that is known to build no graphs goes without it.
        """
        from fkat_torch import patching

        # `torch.autograd.grad` comes here too, as for saliency maps, attacks and the derivatives of a PINN.
        patch = patching.wrap(sys.modules["torch.autograd"], "_engine_run_backward", self._backward_began)
        self._watching.enter_context(patch)
        self._listens_for_backward = True

    def _backward_began(self, args: object, kwargs: object) -> None:
        self._has_seen_backward = True

    def _batch_ended(self, batch: object, loss: object) -> None:
        stage = self._run.stage
        if stage is None or stage != self._stage:
            self.close()
            return
        self._counts.append(sys.modules["torch.autograd"]._get_sequence_nr())
        nodes = [later - earlier for earlier, later in pairwise(self._counts)]
        if stage == "train":
            self._nodes_in_training = nodes[-1]
        else:
            self._judge(stage, max(nodes))
        if len(self._counts) > _BATCHES:
            self.close()

    def _judge(self, stage: Stage, nodes: int) -> None:
        self.stages.discard(stage)
        if not self._nodes_in_training:
            return
        if nodes <= SHARE * self._nodes_in_training:
            self._stages_without_graphs.add(stage)
            return
        self._stages_without_graphs.discard(stage)
        if not self._listens_for_backward:  # its graphs may have been used unheard, so begin anew
            self._counts = self._counts[-1:]
            self._listen_for_backward()
        elif not self._has_seen_backward:
            self.stages.add(stage)
