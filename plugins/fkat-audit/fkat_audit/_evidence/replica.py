"""What a rank tells rank 0 about its weights and its batches."""

import math
import zlib
from typing import Any, TypedDict

import torch

from fkat_audit._evidence.layout import Layout
from fkat_audit._evidence.snapshot import Parameter, Snapshot
from fkat_audit._facts import BATCHES, LoaderFacts
from fkat_audit._notebook import Notebook
from fkat_torch.copies import digest

_MAX_PARTS = 24
_FIRST_SNAPSHOTS = 4
_LAST_SNAPSHOTS = 10


class Replica(TypedDict):
    """One rank's side of the comparison between ranks. All of it is JSON."""

    first_step: int
    kind: str
    group: list[int]
    must_agree: bool
    structure: int
    """A digest of the parameters' sizes."""
    settings: list[float | None]
    """The first learning rates."""
    parts: list[str]
    """The name of the first parameter in each part of the model. Those that DDP does not wrap come last."""
    wrapped_parts: int
    weights: list[tuple[int, list[int]]]
    """For the first audited steps and the latest, a digest of each part."""
    trail: dict[str, int]
    """By step, a digest of a few parameters as the backward pass began."""
    last_weights: int | None
    """A digest of the samples of all the modules' trainable parameters, after training."""
    batches: list[int | None]
    losses: list[int | None]
    seed: int | None
    """The seed of the random stream, if dropout draws from it."""
    is_stage: bool
    """Its backward pass begins at no single number, as in a pipeline."""
    sends_weights: bool
    loader: dict[str, Any] | None
    wrapper_line: str | None
    optimizer_line: str | None


class ReplicaRecord:
    """Fills in this rank's `Replica` as the audits go."""

    def __init__(self, first_step: int, notebook: Notebook) -> None:
        self._notebook = notebook
        self.replica = Replica(
            first_step=first_step,
            kind="other",
            group=[],
            must_agree=True,
            structure=0,
            settings=[],
            parts=[],
            wrapped_parts=0,
            weights=[],
            trail={},
            last_weights=None,
            batches=[],
            losses=[],
            seed=None,
            is_stage=False,
            sends_weights=False,
            loader=None,
            wrapper_line=None,
            optimizer_line=None,
        )

    def copy_to_post(self) -> Replica:
        """A copy for another thread. It may share the lists, which are replaced and never changed in place."""
        return {**self.replica, "trail": dict(self.replica["trail"])}

    def see(self, snapshot: Snapshot, layout: Layout, is_synchronized: bool) -> None:
        replica = self.replica
        in_modules = [parameter for parameter in snapshot.parameters if parameter.module]
        compared = [parameter for parameter in in_modules if parameter.key not in layout.ignored]
        wrapped = _split([parameter for parameter in compared if parameter.key in layout.wrapped])
        others = _split([parameter for parameter in compared if parameter.key not in layout.wrapped])
        parts = wrapped + others
        sizes = [parameter.size for parameter in compared]
        structure = zlib.crc32(repr(sizes).encode())
        if structure != replica["structure"] or layout.kind != replica["kind"]:
            rates = dict.fromkeys(parameter.learning_rate for parameter in compared)
            replica["structure"] = structure
            replica["weights"] = []
            replica["settings"] = list(rates)[:_MAX_PARTS]
        optimizer = next((parameter.optimizer for parameter in compared if parameter.optimizer), None)
        replica["kind"] = layout.kind
        replica["group"] = list(layout.group)
        replica["wrapped_parts"] = len(wrapped)
        replica["must_agree"] &= layout.must_agree and is_synchronized
        replica["parts"] = [part[0].name for part in parts]
        replica["wrapper_line"] = self._notebook.line(layout.frame)
        replica["optimizer_line"] = self._notebook.line(optimizer.frame if optimizer else None)
        if layout.kind in ("ddp", "unwrapped"):
            self._add_weights(snapshot.step, parts)

    def _add_weights(self, step: int, parts: list[list[Parameter]]) -> None:
        weights = self.replica["weights"]
        if weights and weights[-1][0] == step:
            return
        first = weights[:_FIRST_SNAPSHOTS]
        latest = weights[_FIRST_SNAPSHOTS:][-_LAST_SNAPSHOTS:]
        digests = [_digest_of(part) for part in parts]
        self.replica["weights"] = [*first, *latest, (step, digests)]

    def see_last(self, snapshot: Snapshot) -> None:
        if snapshot.parameters:
            in_modules = [parameter for parameter in snapshot.parameters if parameter.module]
            self.replica["last_weights"] = _digest_of(in_modules)

    def see_trail(self, step: int, weights: int) -> None:
        self.replica["trail"][str(step)] = weights

    def see_batch(self, batch: int | None, loss: int | None) -> None:
        if len(self.replica["batches"]) < BATCHES:
            self.replica["batches"] = [*self.replica["batches"], batch]
            self.replica["losses"] = [*self.replica["losses"], loss]

    def see_loader(self, loader: LoaderFacts) -> None:
        self.replica["loader"] = self.replica["loader"] or loader._asdict()

    def see_dropout(self) -> None:
        self.replica["seed"] = torch.initial_seed()

    @property
    def needs_trail(self) -> bool:
        """Whether the replicas may differ for a while, so that their weights have to be sampled at every step."""
        return self.replica["kind"] in ("ddp", "unwrapped") and not self.replica["must_agree"]


def _digest_of(parameters: list[Parameter]) -> int:
    return digest(parameter.weights for parameter in parameters)


def _split(parameters: list[Parameter]) -> list[list[Parameter]]:
    size = math.ceil(len(parameters) / _MAX_PARTS) or 1
    return [parameters[start : start + size] for start in range(0, len(parameters), size)]
