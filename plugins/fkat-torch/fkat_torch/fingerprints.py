"""Numbers that are the same for equal batches, weights and random states. Reading them changes none of those."""

import ctypes
import pickle
import struct
import sys
import zlib
from collections.abc import Callable
from itertools import islice
from typing import Any

import torch

from fkat_core import Budget
from fkat_core.toolkit import initialized_cuda
from fkat_torch.batches import contents, is_array
from fkat_torch.copies import Copies, Samples, digest
from fkat_torch.models import every_module, own_weights, param_groups, requiring_gradients
from fkat_torch.objects import is_a
from fkat_torch.tensors import unobserved

_ELEMENTS = 512
_MAX_PARTS = 64
_ARRAY_BYTES = Budget.bytes // 8

_TWISTER_BYTES = 4 * (624 + 1)  # its words, and the position among them

_WEIGHTS = 4
_CANDIDATES = 16  # for those, as some may be frozen


def fingerprint(batch: Any, copies: Copies, then: Callable[[int | None], object]) -> bool:
    """Hash a sample of the batch, and have `copies` call `then` with the hash, which is the same for equal batches.

    `then` gets None if no tensor, array or string can be read. Returns whether the batch has any of those.
    """
    parts = [value for _, value in contents(batch)]
    tensors = [part for part in parts if is_a(part, torch.Tensor)][:_MAX_PARTS]
    others = [_excerpt(part) for part in parts if not is_a(part, torch.Tensor)]
    has_content = any(isinstance(excerpt, bytes | str) for excerpt in others)
    rest = zlib.crc32(ascii(others).encode())

    def combine(samples: Samples) -> None:
        then(digest(samples) ^ rest if has_content or any(samples) else None)

    copies.read(tensors, combine, _ELEMENTS)
    return has_content or bool(tensors)


def _excerpt(value: Any) -> object:
    if not is_array(value):
        return value[:_ELEMENTS] if type(value) is str else value
    if value.dtype.hasobject:
        return None
    # Only its start is read, as it may be mapped from a file.
    end = min(value.size, _ARRAY_BYTES // max(value.itemsize, 1))
    odd_step = (end // _ELEMENTS) | 1
    return value.flat[:end:odd_step].tobytes()


def some_weights(optimizers: list[Any], model: Any) -> list[Any]:
    """A few trained weights, from the first to the last, found at a cost that is the same for any model."""
    candidates = []
    for optimizer in _spaced(optimizers, 2):
        for group in _spaced(param_groups(optimizer), 2):
            candidates += _spaced(group["params"], _CANDIDATES)
    if not candidates:
        for submodule in islice(every_module(model), _CANDIDATES):
            candidates += islice(own_weights(submodule.module).values(), _WEIGHTS)
    return _spaced(requiring_gradients(candidates) or candidates, _WEIGHTS)


def _spaced(items: list[Any], count: int) -> list[Any]:
    if len(items) <= count:
        return items
    return [items[(len(items) - 1) * nth // (count - 1)] for nth in range(count)]


def random_states() -> dict[str, int | None]:
    """A number for each global generator: `torch`, `CUDA`, `NumPy` and `Python`. None for one that is not loaded.

    A GPU's generator is kept on the host, so this waits for nothing. Do not call it while a graph is captured.
    """
    return {
        "torch": _torch_state(),
        "CUDA": _cuda_state(),
        "NumPy": _numpy_state(),
        "Python": _python_state(),
    }


def _torch_state() -> int:
    with unobserved():
        state = torch.default_generator.get_state()
        return zlib.crc32(ctypes.string_at(state.data_ptr(), state.numel()))


def _cuda_state() -> int | None:
    """A hash of the CUDA generators' states, without the devices' indices or the devices that have drawn nothing."""
    cuda = initialized_cuda()
    if cuda is None:
        return None
    states = b""
    for generator in cuda.default_generators:
        seed = generator.initial_seed()
        offset = generator.get_offset()
        if offset:
            states += struct.pack("<QQ", seed, offset)
    return zlib.crc32(states)


def _numpy_state() -> int | None:
    numpy_random: Any = sys.modules.get("numpy.random")
    if not hasattr(numpy_random, "get_bit_generator"):
        return None
    generator = numpy_random.get_bit_generator()
    if type(generator) is numpy_random.MT19937:  # whose `state` is copied in a loop that takes thirty times as long
        return zlib.crc32(ctypes.string_at(generator.ctypes.state_address, _TWISTER_BYTES))
    return zlib.crc32(pickle.dumps(generator.state))


def _python_state() -> int | None:
    getstate = getattr(sys.modules.get("random"), "getstate", None)
    if getstate is None:
        return None
    return hash(getstate()[1]) & 0xFFFFFFFF  # the hash of whole numbers has no salt
