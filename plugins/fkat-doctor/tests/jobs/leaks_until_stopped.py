"""Leaks a megabyte a step that no variable keeps, until it is asked to stop."""

import ctypes
import time

import fkat_core

library = ctypes.CDLL(None)
text = b"x" * 1_000_000
with fkat_core.Run() as run:
    for _ in run.steps(range(1000)):
        library.strdup(text)
        time.sleep(0.02)
