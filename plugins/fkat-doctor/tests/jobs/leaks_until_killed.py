"""Keeps a megabyte a step, until the kernel kills it."""

import itertools
import time

import fkat_core

kept = []
with fkat_core.Run() as run:
    for _ in run.steps(itertools.count()):
        kept.append(b"x" * 1_000_000)  # culprit
        time.sleep(0.02)
