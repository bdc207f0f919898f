"""The indices that a sampler gives, as plain integers and in words."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor
from torch.utils.data import Subset

from fkat_core.toolkit import name_samples
from fkat_torch.batches import is_array, plain_array
from fkat_torch.objects import attributes, is_a
from fkat_torch.tensors import local, unobserved

MOST_INDICES = 1024
"""The most that are kept of one batch."""


def as_indices(asked: Any) -> tuple[int, ...]:
    """What a sampler has given, as integers. Empty unless it is one integer, or a list, array or tensor of them."""
    if type(asked) is int:
        return (asked,)
    if type(asked) in (list, tuple, range):
        return _as_flat_indices(asked[:MOST_INDICES])
    numpy = sys.modules.get("numpy")
    if numpy is not None and is_a(asked, numpy.integer):
        return (int(asked),)
    if is_array(asked):
        return as_indices(plain_array(asked).reshape(-1)[:MOST_INDICES].tolist())
    if not is_a(asked, Tensor):
        return ()
    with unobserved():
        tensor = local(asked)
        if tensor is None or not tensor.is_cpu:
            return ()
        return as_indices(tensor.reshape(-1)[:MOST_INDICES].tolist())


def _as_flat_indices(items: Iterable[Any]) -> tuple[int, ...]:
    """Empty unless each item is one integer."""
    indices: list[int] = []
    for item in items:
        of_item = as_indices(item)
        if len(of_item) != 1:
            return ()
        indices += of_item
    return tuple(indices)


def under_subsets(samples: Iterable[int], dataset: Any) -> tuple[int, ...]:
    """Map indices in a `Subset`, as `random_split` makes, to those in the whole dataset. Empty if they are unknown."""
    indices = tuple(samples)
    while is_a(dataset, Subset):
        stored = attributes(dataset)
        chosen: Any = stored.get("indices")
        if is_array(chosen):
            chosen = plain_array(chosen)
        elif type(chosen) not in (list, tuple, range, Tensor):
            return ()
        try:
            with unobserved():
                indices = as_indices([chosen[index] for index in indices])
        except IndexError:
            return ()
        dataset = stored.get("dataset")
    return indices


def name_in_dataset(samples: Sequence[int], dataset: Any) -> str:
    """Name the samples, as in `sample 7`. For a `Subset`, add their indices in the whole dataset."""
    whole = under_subsets(samples, dataset)
    if not whole or whole == tuple(samples):
        return name_samples(samples)
    return f"{name_samples(samples)} of the Subset ({name_samples(whole)} of the whole dataset)"
