"""Fills in a step's fingerprints, as its samples arrive from the device. It is for the training thread alone."""

import functools
import struct
import zlib
from typing import Any

from fkat_core import Bridge
from fkat_torch.copies import Copies, Samples, digest
from fkat_torch.fingerprints import fingerprint, random_states, some_weights

_ELEMENTS_OF_A_WEIGHT = 32

Reading = dict[str, int | None]


class Reader(Copies):
    """Takes fingerprints of a step, and writes each into the step's reading once its samples have arrived."""

    def add_batch(self, batch: Any, loss: Any, reading: Reading) -> None:
        """Add a batch and its loss to the reading. A step with several batches gets one fingerprint of them all."""
        fingerprint(batch, self, functools.partial(_combine, reading, "batch"))
        if type(loss) is float:
            _combine(reading, "loss", zlib.crc32(struct.pack("d", loss)))
        else:
            self.read([loss], lambda samples: _combine(reading, "loss", _digest_if_read(samples)))

    def read_state(self, bridge: Bridge, reading: Reading) -> None:
        """Add fingerprints of the present weights and random state to the reading."""
        reading.update(random_states())
        weights = some_weights(list(bridge.optimizers), bridge.model)
        self.read(
            weights,
            lambda samples: reading.update(weights=_digest_if_read(samples)),
            _ELEMENTS_OF_A_WEIGHT,
        )


def _digest_if_read(samples: Samples) -> int | None:
    return digest(samples) if any(samples) else None


def _combine(reading: Reading, name: str, number: int | None) -> None:
    if number is not None:
        reading[name] = zlib.crc32(struct.pack("<I", number), reading.get(name) or 0)
