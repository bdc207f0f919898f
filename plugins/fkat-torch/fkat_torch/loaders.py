"""How many batches a loader has. `len` would call the data set's own `__len__`, which may do anything."""

from typing import Any

import torch
from torch.utils import data

from fkat_torch.objects import attributes, is_a
from fkat_torch.tensors import field, unobserved

_TORCHS_LENGTHS = (data.DataLoader.__len__, data.dataloader._BaseDataLoaderIter.__len__)


def number_of_batches(loader: Any) -> int | None:
    """Of a DataLoader or its iterator. None unless torch's own classes and built-in containers decide it."""
    stored = attributes(loader)
    if "base_dataloader" in stored:  # Accelerate's wrapper
        return number_of_batches(stored["base_dataloader"])
    if getattr(type(loader), "__len__", None) not in _TORCHS_LENGTHS:
        return None
    samplers = (stored.get(name) for name in ("_index_sampler", "batch_sampler", "sampler"))
    return _length(next((sampler for sampler in samplers if sampler is not None), None))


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
    if kind is data.BatchSampler and (samples := _length(stored["sampler"])) is not None:
        whole_batches, rest = divmod(samples, int(stored["batch_size"]))
        return whole_batches + bool(rest and not stored["drop_last"])
    return None
