"""Decides which batches are fingerprinted, and which pass over a loader each belongs to."""

import functools
import itertools
from typing import Any

import attrs
import torch

from fkat_audit._evidence.batches import loader_facts, source_of
from fkat_audit._evidence.origins import Pass, origins
from fkat_audit._evidence.replica import ReplicaRecord
from fkat_audit._facts import BATCHES, Epoch
from fkat_audit._notebook import Notebook
from fkat_torch.copies import Copies, Samples, digest
from fkat_torch.fingerprints import fingerprint
from fkat_torch.objects import ByIdentity, is_a
from fkat_torch.tensors import unobserved

_OF_EACH_EPOCH = 4
_EPOCHS = 3
_MAX_BATCHES = 200


@attrs.define(eq=False)
class _Followed:
    """A pass over a loader, with the number of training batches that it has been seen to feed."""

    epoch: Epoch
    batches: int = 0
    position: int = 0
    """How many batches its iterator had yielded at the last of those."""


class DataAudit:
    """Fingerprints the first batches of the first epochs, which show data that repeats or that ranks share."""

    def __init__(self, copies: Copies, record: ReplicaRecord | None, notebook: Notebook) -> None:
        self.wanted = BATCHES
        """How many more batches to look at."""
        self.has_batches = False
        """Whether the bridge passes on batches that can be fingerprinted."""
        self._copies = copies
        self._record = record
        self._notebook = notebook
        self._epochs: dict[_Followed, Epoch] = {}
        self._sources: ByIdentity[int] = ByIdentity()
        self._source_numbers = itertools.count(1)
        self._optimizers_made = 0
        self._budget = _MAX_BATCHES
        self._passes: dict[Pass, _Followed] = {}
        self._trained_passes = 0
        self._inputs: list[int | None] = []

    def pass_began(self) -> None:
        if self._trained_passes < _EPOCHS and self._budget > 0:
            self.wanted = max(self.wanted, _OF_EACH_EPOCH)

    def optimizer_made(self) -> None:
        self._optimizers_made += 1

    def see_inputs(self, tensors: list[Any]) -> None:
        """Fingerprint the model's inputs, for where the bridge has no batch, as in a loop with no DataLoader."""
        fingerprint(tensors, self._copies, self._inputs.append)

    def see(self, batch: Any, loss: Any, step: int, number: int) -> None:
        """Look at a batch that has just been trained on. It is the `number`th of this training."""
        self.wanted -= 1
        self._budget -= 1
        passes = self._advanced(step, number)
        if self._record and is_a(loss, torch.Tensor) and _has_several_elements(loss):
            self._record.replica["is_stage"] = True
        losses: Samples = []
        self._copies.read([loss] if self._record else [], losses.extend)
        see = functools.partial(self._see, passes, losses)
        if fingerprint(batch, self._copies, see):
            self.has_batches = True

    def _see(self, passes: list[_Followed], losses: Samples, batch: int | None) -> None:
        inputs = self._inputs.pop() if self._inputs else None
        if self._record:
            loss = digest(losses) if any(losses) else None
            self._record.see_batch(batch if self.has_batches else inputs, loss)
        for followed in passes:
            followed.epoch = followed.epoch._replace(
                fingerprints=[*followed.epoch.fingerprints, batch],
                optimizers_made=self._optimizers_made,
            )
            self._epochs[followed] = followed.epoch
            self._notebook.note(epochs=list(self._epochs.values()))

    def _advanced(self, step: int, number: int) -> list[_Followed]:
        """The passes that feed this batch. One for validation is over by now, or stands still."""
        before = self._passes
        self._passes = {}
        advanced = []
        for iterator, begun in origins.passes.items():
            position = getattr(iterator, "_num_yielded", 0)
            if not position:
                continue
            followed = before.get(begun)
            if followed is None:
                followed = _Followed(self._new_epoch(iterator, begun, step, number))
            self._passes[begun] = followed
            # A trainer may fetch all of a step's batches at once, so the position need not rise with each.
            if position > followed.batches:
                followed.batches += 1
                if position > followed.position:
                    followed.epoch = followed.epoch._replace(advances=followed.epoch.advances + 1)
                followed.position = position
                advanced.append(followed)
                self._follow(followed)
        return advanced

    def _new_epoch(self, iterator: Any, begun: Pass, step: int, number: int) -> Epoch:
        source = source_of(iterator)
        source_number = self._sources.get(source) or next(self._source_numbers)
        self._sources.set(source, source_number)
        loader = loader_facts(iterator, source_number, begun.loader, self._notebook.line)
        return Epoch(loader, self._notebook.line(begun.frame), step, number)

    def _follow(self, followed: _Followed) -> None:
        epoch = followed.epoch
        loader = epoch.loader
        feeds_training = epoch.advances > 1 or loader.length == 1 or len(self._passes) == 1
        if self._record and feeds_training:
            self._record.see_loader(loader)
        if followed.batches == 1 and loader.is_iterable and not self._trained_passes:
            self.wanted = max(self.wanted, 2 * loader.workers - 1)
        if followed.batches == _OF_EACH_EPOCH and epoch.advances > 1:
            self._trained_passes += 1


def _has_several_elements(tensor: Any) -> bool:
    with unobserved():
        return torch.Tensor.numel(tensor) > 1
