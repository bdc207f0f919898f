"""TensorBoard's events, as the bytes of an event file.

TensorBoard's own writer brings NumPy, a thread and, if it is installed, TensorFlow. Its messages alone are light.
"""

import functools
import struct
import textwrap
import time
from collections.abc import Mapping
from typing import Any


def header() -> bytes:
    """Without this version, a reader would take a step that goes back as a reason to drop later points."""
    return _framed(_event(wall_time=time.time(), file_version="brain.Event:2"))


def scalars(values: Mapping[str, float], step: int, when: float) -> bytes:
    event = _event(wall_time=when, step=step)
    for name, value in values.items():
        event.summary.value.add(tag=_utf8(name), simple_value=value)
    return _framed(event)


def text(name: str, content: str, step: int) -> bytes:
    from tensorboard.compat.proto.types_pb2 import DT_STRING

    event = _event(wall_time=time.time(), step=step)
    value = event.summary.value.add(tag=_utf8(name))
    value.metadata.plugin_data.plugin_name = "text"
    value.tensor.dtype = DT_STRING
    # The page renders Markdown, and shows an indented block as it is.
    value.tensor.string_val.append(_utf8(textwrap.indent(content, "    ")))
    return _framed(event)


def _event(**fields: object) -> Any:
    from tensorboard.compat.proto.event_pb2 import Event

    return Event(**fields)


def _utf8(content: str) -> bytes:
    return content.encode(errors="backslashreplace")


def _framed(event: Any) -> bytes:
    data: bytes = event.SerializeToString()
    length = struct.pack("<Q", len(data))
    return length + _checksum(length) + data + _checksum(data)


def _checksum(data: bytes) -> bytes:
    """The masked CRC-32C of the TFRecord format."""
    table, crc = _crc_table(), 0xFFFFFFFF
    for byte in data:
        crc = table[(crc ^ byte) & 0xFF] ^ (crc >> 8)
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


@functools.cache
def _crc_table() -> list[int]:
    table = list(range(256))
    for _ in range(8):
        table = [(crc >> 1) ^ (0x82F63B78 if crc & 1 else 0) for crc in table]
    return table
