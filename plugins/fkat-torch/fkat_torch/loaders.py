"""How many batches a loader has. `len` would call the data set's own `__len__`, which may do anything."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.utils import data

from fkat_torch.objects import attributes, is_a
from fkat_torch.tensors import field, unobserved

_TORCHS_LENGTHS = (data.DataLoader.__len__, data.dataloader._BaseDataLoaderIter.__len__)


def number_of_batches(loader: Any) -> int | None:
    """The length of a DataLoader or its iterator. None unless torch's own classes and built-in containers decide it."""
    stored = attributes(loader)
    if type(loader).__name__ == "DataLoaderDispatcher":  # Accelerate's, which deals its batches out to the ranks
        return None
    if "base_dataloader" in stored:  # Accelerate's wrapper
        return number_of_batches(stored["base_dataloader"])
    if getattr(type(loader), "__len__", None) not in _TORCHS_LENGTHS:
        return None
    for name in ("_index_sampler", "batch_sampler", "sampler"):
        if stored.get(name) is not None:
            return _length(stored[name])
    return None


def _length(value: Any) -> int | None:
    kind = type(value)
    stored = attributes(value)
    if kind in (list, tuple, range):
        return len(value)
    if is_a(value, torch.Tensor):
        with unobserved():
            return int(field(value, "shape")[0])
    if kind is data.TensorDataset:
        return _length(stored["tensors"][0])
    if kind in (data.Subset, data.SubsetRandomSampler):
        return _length(stored["indices"])
    if kind in (data.DistributedSampler, data.WeightedRandomSampler):
        return int(stored["num_samples"])
    if kind in (data.SequentialSampler, data.RandomSampler):
        return stored.get("_num_samples") or _length(stored["data_source"])
    if kind is data.BatchSampler:
        return _length_of_batch_sampler(stored)
    return None


def _length_of_batch_sampler(stored: Mapping[str, Any]) -> int | None:
    samples = _length(stored["sampler"])
    if samples is None:
        return None
    whole_batches, rest = divmod(samples, int(stored["batch_size"]))
    has_short_batch = rest and not stored["drop_last"]
    return whole_batches + 1 if has_short_batch else whole_batches
