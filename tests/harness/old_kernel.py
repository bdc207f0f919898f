"""Takes newer system calls from this process and its children, with a real seccomp filter."""

import ctypes
import errno
import platform
import struct

_IOCTL = {"x86_64": 16, "aarch64": 29}.get(platform.machine())
CAN_FILTER = _IOCTL is not None and platform.system() == "Linux"
_PIDFD_OPEN, _PIDFD_GET_INFO = 434, 0xC040FF0B
_LOAD, _IF_EQUAL, _RETURN, _FAIL, _ALLOW = 0x20, 0x15, 0x06, 0x0005_0000, 0x7FFF_0000


def become(version):
    """Linux 4.18 has no pidfd, and 5.x has one that does not tell a process's status."""
    program = [
        (_LOAD, 0, 0, 0),  # the call's number
        (_IF_EQUAL, 0, 1, _PIDFD_OPEN),
        (_RETURN, 0, 0, _FAIL | errno.ENOSYS if version == "4.18" else _ALLOW),
        (_IF_EQUAL, 0, 3, _IOCTL),
        (_LOAD, 0, 0, 24),  # its second argument
        (_IF_EQUAL, 0, 1, _PIDFD_GET_INFO),
        (_RETURN, 0, 0, _FAIL | errno.ENOTTY),
        (_RETURN, 0, 0, _ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    prctl, zero = ctypes.CDLL(None).prctl, ctypes.c_ulong(0)
    assert prctl(38, ctypes.c_ulong(1), zero, zero, zero) == 0  # PR_SET_NO_NEW_PRIVS
    assert prctl(22, ctypes.c_ulong(2), struct.pack("HP", len(program), ctypes.addressof(code))) == 0  # PR_SET_SECCOMP
