"""The list of jobs. Each file in `jobs/` adds to it with `@job`."""

import contextlib
import dataclasses
import importlib
import inspect
import pkgutil
from collections.abc import Callable

BRIDGES = ("loop", "lightning", "transformers")
_cases = {}


@dataclasses.dataclass(frozen=True)
class Case:
    """One job under one bridge."""

    function: Callable
    bridge: str
    quick: bool = False  # runs in CI too
    status: int = 0  # without fkat
    ranks: int = 1
    fresh: bool = False  # needs a new interpreter, and so a `fkat run` of its own
    launcher: tuple[str, ...] = ()  # arguments of Python before the script
    borrowed: bool = False  # needs the libraries in requirements.txt
    gpu: bool = False  # is part of `make gpu-check`
    generated: bool = False  # is composed from a seed, and prints what it is made of
    documented: tuple[str, ...] = ()  # kinds of difference that docs/architecture.md lists
    unstable: tuple[str, ...] = ()  # files whose content differs between any two runs

    @property
    def name(self):
        return f"{self.function.__name__}/{self.bridge}"

    def around(self, training):
        """A context manager for the training, which gives what to call in each step, if anything."""
        if inspect.isgeneratorfunction(self.function):
            return contextlib.contextmanager(self.function)(training)
        return contextlib.nullcontext(lambda: self.function(training))


def job(*bridges, quick=None, **details):
    """Runs the function under these bridges, by default all, and in CI under the bridge `quick`.

    It gets a `Training`. A plain function is called in each step, before the forward pass. A generator changes the
    `Training`, then yields while it trains; if it yields a function, that is called in each step.
    """

    def add(function):
        for bridge in bridges or BRIDGES:
            case = Case(function, bridge, quick=bridge == quick, **details)
            assert _cases.setdefault(case.name, case) is case, f"two jobs are called {case.name}"
        return function

    return add


def cases():
    for module in pkgutil.iter_modules(importlib.import_module("differential.jobs").__path__):
        importlib.import_module(f"differential.jobs.{module.name}")
    return _cases
