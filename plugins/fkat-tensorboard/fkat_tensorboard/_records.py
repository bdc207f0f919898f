"""TensorBoard's events, as the bytes of an event file.

The few protobuf fields are encoded here, because merely installing TensorBoard changes the logger that Lightning
picks by default. Their numbers are those of its event.proto, summary.proto and tensor.proto.
"""

import functools
import itertools
import math
import struct
import textwrap
import time
from collections.abc import Iterator, Mapping
from typing import BinaryIO

# protobuf's wire types
_VARINT = 0
_DOUBLE = 1
_BYTES = 2
_FLOAT = 5

# A record is its length, the length's checksum, its data, and the data's checksum.
_LENGTH_BYTES = 8
_CHECKSUM_BYTES = 4
_PREFIX_BYTES = _LENGTH_BYTES + _CHECKSUM_BYTES

_DT_STRING = 7
_TEXT_METADATA = b"\x4a\x08\x0a\x06\x0a\x04text"  # Value.metadata.plugin_data.plugin_name


def header() -> bytes:
    """An event file's first record, its version. Without it, a step that goes back makes a reader drop later points."""
    return _event(time.time(), 0, _bytes(3, b"brain.Event:2"))  # Event.file_version


def scalars(values: Mapping[str, float], step: int, when: float) -> bytes:
    simple_values = {name: _key(2, _FLOAT) + _float(value) for name, value in values.items()}
    return _summary(when, step, simple_values)


def text(name: str, content: str, step: int) -> bytes:
    # The page renders Markdown, and shows an indented block as it is.
    block = textwrap.indent(content, "    ")
    tensor = _number(1, _DT_STRING) + _bytes(8, _utf8(block))  # dtype, string_val
    return _summary(time.time(), step, {name: _bytes(8, tensor) + _TEXT_METADATA})


def read_scalars(file: BinaryIO) -> Iterator[tuple[float, bytes]]:
    """The time and the bytes of each whole record of scalars, in a file that was written here."""
    for record in itertools.islice(_whole_records(file), 1, None):  # the first is the header
        data = record[_PREFIX_BYTES:-_CHECKSUM_BYTES]
        if not data.endswith(_TEXT_METADATA):
            (when,) = struct.unpack_from("<d", data, 1)  # the first field, after its key
            yield when, record


def _whole_records(file: BinaryIO) -> Iterator[bytes]:
    """The records up to the first that is cut short or damaged."""
    while True:
        prefix = file.read(_PREFIX_BYTES)
        length = prefix[:_LENGTH_BYTES]
        if prefix[_LENGTH_BYTES:] != _checksum(length):
            return
        size = int.from_bytes(length, "little") + _CHECKSUM_BYTES
        rest = file.read(size)
        if len(rest) < size:
            return
        yield prefix + rest


def _summary(when: float, step: int, values: Mapping[str, bytes]) -> bytes:
    """A record whose Event.summary has a Summary.value for each name, with the name as its Value.tag."""
    tagged = [_bytes(1, _utf8(name)) + fields for name, fields in values.items()]
    summary = b"".join(_bytes(1, value) for value in tagged)
    return _event(when, step, _bytes(5, summary))


def _event(when: float, step: int, content: bytes) -> bytes:
    data = _key(1, _DOUBLE) + struct.pack("<d", when) + _number(2, step) + content
    length = struct.pack("<Q", len(data))
    return length + _checksum(length) + data + _checksum(data)


def _key(field: int, wire_type: int) -> bytes:
    return bytes([field << 3 | wire_type])


def _number(field: int, value: int) -> bytes:
    return _key(field, _VARINT) + _varint(value % 2**64)


def _bytes(field: int, value: bytes) -> bytes:
    return _key(field, _BYTES) + _varint(len(value)) + value


def _varint(value: int) -> bytes:
    """A protobuf varint: seven bits to a byte, lowest first. The eighth says that more follow."""
    if value < 0x80:
        return bytes([value])
    return bytes([(value & 0x7F) | 0x80]) + _varint(value >> 7)


def _float(value: float) -> bytes:
    try:
        return struct.pack("<f", value)
    except OverflowError:
        return struct.pack("<f", math.copysign(math.inf, value))


def _utf8(content: str) -> bytes:
    return content.encode(errors="backslashreplace")


def _checksum(data: bytes) -> bytes:
    """The masked CRC-32C of the TFRecord format."""
    table = _crc_table()
    crc = 0xFFFFFFFF
    for byte in data:
        crc = table[(crc ^ byte) & 0xFF] ^ (crc >> 8)
    crc ^= 0xFFFFFFFF
    rotated = (crc >> 15) | (crc << 17)
    return struct.pack("<I", (rotated + 0xA282EAD8) & 0xFFFFFFFF)


@functools.cache
def _crc_table() -> list[int]:
    table = list(range(256))
    for _ in range(8):
        table = [(crc >> 1) ^ (0x82F63B78 if crc & 1 else 0) for crc in table]
    return table
