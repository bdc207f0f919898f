"""What a file holds, however it is packed."""

import base64
import contextlib
import gzip
import io
import re
import zipfile
import zlib

import lz4.frame


def unpacked(data):
    """The bytes out of their gzip, LZ4 or zip, followed by whatever base64 and zlib streams in them hold."""
    if data.startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            return b"\n".join(name.encode() + unpacked(archive.read(name)) for name in archive.namelist())
    if data.startswith(b"\x1f\x8b"):
        data = gzip.decompress(data)
    elif data.startswith(b"\x04\x22\x4d\x18"):
        data = lz4.frame.decompress(data)
    for found in re.findall(rb"[A-Za-z0-9+/]{200,}", data):
        data += base64.b64decode(found[: len(found) // 4 * 4])
    streams = []
    for header in re.finditer(rb"\x78[\x01\x9c\xda]|\x1f\x8b\x08", data):
        with contextlib.suppress(zlib.error):
            streams.append(zlib.decompressobj(wbits=zlib.MAX_WBITS | 32).decompress(memoryview(data)[header.start() :]))
    return b"".join([data, *streams])
