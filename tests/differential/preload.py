"""The harness's zygote, with transformers imported too. It first writes its environment to the file given."""

import ctypes
import gc
import importlib
import itertools
import json
import mmap
import os
import sys
from pathlib import Path

import numpy


def resident_library_pages():
    addresses = []
    with open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
        for span, permissions, *rest in map(str.split, Path("/proc/self/maps").read_text().splitlines()):
            if permissions.startswith("r") and ".so" in rest[-1]:
                first, end = (int(address, 16) // mmap.PAGESIZE for address in span.split("-"))
                entries = numpy.frombuffer(os.pread(pagemap.fileno(), (end - first) * 8, first * 8), numpy.uint64)
                addresses += ((first + numpy.flatnonzero(entries >> 63)) * mmap.PAGESIZE).tolist()
    return addresses


def after_fork():
    """A fork drops the libraries' pages from RSS. A job that had imported torch itself would have them already."""
    if next(generations) == 2:  # the first is the keeper
        for address in pages:
            ctypes.string_at(address, 1)


Path(sys.argv[1]).write_text(json.dumps(dict(os.environ)) + "\n")
gc.disable()  # until the zygote is ready
for name in ("torch._dynamo", "lightning", "transformers.trainer"):
    importlib.import_module(name)
sys.stdout.flush()
pages, generations = resident_library_pages(), itertools.count(1)
os.register_at_fork(after_in_child=after_fork)
zygote = Path(__file__).parents[1] / "harness" / "zygote.py"
exec(compile(zygote.read_bytes(), zygote, "exec"), {})
