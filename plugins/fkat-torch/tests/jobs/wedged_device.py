"""Asks a wedged device on a thread. Only Python on the main thread can free it, which takes the GIL."""

import ctypes
import os
import sys
import threading
import time
import types
from pathlib import Path

import torch

from fkat_torch import device

torch._C.__file__ = sys.argv[1]
handle, unblock = os.pipe()
stream = types.SimpleNamespace(cuda_stream=handle)
event = types.SimpleNamespace(cuda_event=handle)


def ask(question, subject):
    try:
        print(question(subject))
    except RuntimeError as error:
        print(error)


for question, subject, answer in (
    (device.is_idle, stream, b"d"),
    (device.has_passed, event, b"n"),
    (device.has_passed, event, b"x"),
):
    thread = threading.Thread(target=ask, args=(question, subject))
    thread.start()
    while f" {hex(handle)} " not in Path(f"/proc/self/task/{thread.native_id}/syscall").read_text():
        time.sleep(0.01)
    os.write(unblock, answer)
    thread.join()
    if answer == b"n":
        print("left for the job:", ctypes.CDLL(sys.argv[1]).cudaGetLastError())
