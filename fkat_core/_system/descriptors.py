"""Which files this process has open."""

import contextlib
import os
import re
from collections import Counter

_FOLDER = "/proc/self/fd"
_MOST_READ = 4096
_KINDS = {
    r"socket:": "sockets",
    r"pipe:": "pipes",
    r"/dev/shm/torch_": "tensors shared with DataLoader workers",
}


def open_files() -> Counter[str]:
    """How many files of each kind are open, by `kind_of_file`. Empty outside Linux.

    Only the 4,096 highest descriptors are counted.
    """
    kinds: Counter[str] = Counter()
    with contextlib.suppress(OSError):
        for descriptor in sorted(map(int, os.listdir(_FOLDER)))[-_MOST_READ:]:
            kind = kind_of_file(descriptor)
            if kind is not None:
                kinds[kind] += 1
    return kinds


def kind_of_file(descriptor: int) -> str | None:
    """`sockets`, `pipes`, or a pattern such as `/data/*.png` for files of one folder. None if it is not open."""
    try:
        target = os.readlink(f"{_FOLDER}/{descriptor}").removesuffix(" (deleted)")
    except OSError:
        return None
    for start, kind in _KINDS.items():
        if target.startswith(start):
            return kind
    folder, name = os.path.split(target)
    if folder in ("", "/dev"):
        return target
    suffix = os.path.splitext(name)[1]
    is_a_type = re.fullmatch(r"\.[A-Za-z]\w{0,11}", suffix)
    numbered_folders = re.sub(r"(?<=/)[A-Za-z_-]*\d+(?=/|$)", "*", folder)
    return f"{numbered_folders}/*{suffix if is_a_type else ''}"
