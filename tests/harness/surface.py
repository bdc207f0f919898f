"""Lists all that a program may rely on, through public means alone, so that it works on any version.

For a release: `python tests/harness/surface.py > tests/released/VERSION.json`.
"""

import contextlib
import dis
import importlib
import importlib.metadata
import inspect
import io
import json
import re
import runpy
import shutil
import sys
import tempfile
import time
import typing
from pathlib import Path
from unittest import mock

import attrs

import fkat_core
from fkat_core import hookspecs
from fkat_core.testing import FakeRun

FORMAT_1 = Path(__file__).parents[1] / "formats" / "1"
MODULES = ["fkat_core", "fkat_core.schedule", "fkat_core.testing", "fkat_core.toolkit"]
MODULES += ["fkat_lightning", "fkat_memprofiler", "fkat_transformers"]
MADE_BY_THE_CORE = {"Driver"}  # its constructor takes private types, so no program can call it
KEYED_BY_THE_JOB = {"metrics", "packages", "tags"}


def fkat(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(SystemExit):  # noqa: SIM117
        with mock.patch("sys.argv", ["fkat", *map(str, arguments)]):
            runpy.run_module("fkat_core", run_name="__main__")
    return output.getvalue()


def signature(function):
    """Each parameter's name, kind and, where it can be written down, default."""
    found = []
    for parameter in inspect.signature(function).parameters.values():
        is_plain = isinstance(parameter.default, bool | int | float | str | tuple | None)
        default = "" if parameter.default is parameter.empty else repr(parameter.default) if is_plain else "..."
        found.append(f"{parameter.name} {parameter.kind.name.lower()} {default}".strip())
    return found


def members(cls):
    """The public ones that our own classes define, with those that their constructors set."""
    names = set()
    for base in cls.__mro__:
        if base.__module__.startswith("fkat_"):
            names |= {*vars(base), *vars(base).get("__annotations__", ())}
            if code := getattr(vars(base).get("__init__"), "__code__", None):
                names |= {step.argval for step in dis.get_instructions(code) if step.opname == "STORE_ATTR"}
    protocols = {"__enter__", "__exit__", "__call__", "__len__", "__iter__", "__getitem__", "__and__", "__or__"}
    return sorted(name for name in names if not name.startswith("_") or name in protocols | {"__invert__"})


def python_api():
    names, signatures = [], {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            names.append(path)
            if typing.get_origin(value) is typing.Literal:
                names += [f"{path} {choice}" for choice in typing.get_args(value)]
            elif inspect.isfunction(value):
                signatures[path] = signature(value)
            elif inspect.isclass(value):
                if name not in MADE_BY_THE_CORE and not issubclass(value, BaseException):
                    signatures[path] = signature(value)
                for member in members(value):
                    names.append(f"{path}.{member}")
                    if inspect.isfunction(method := getattr(value, member, None)):
                        signatures[f"{path}.{member}"] = signature(method)
    return names, signatures


def hooks():
    specs = {name: spec for name, spec in vars(hookspecs).items() if hasattr(spec, "fkat_spec")}
    return [
        f"{name}({argument})" for name, spec in specs.items() for argument in ["", *inspect.signature(spec).parameters]
    ]


def entry_points():
    return [f"{entry.group}: {entry.name}" for entry in _entry_points()]


def _entry_points():
    ours = (found for found in importlib.metadata.distributions() if re.match("fkat[-_]", found.name))
    return [entry for distribution in ours for entry in distribution.entry_points]


def options():
    core = re.findall(r"^(?:# )?(\w+) (?:=|is not set)", fkat("config").partition("\n[")[0], re.MULTILINE)
    plugins = "".join(fkat("plugins", entry.name) for entry in _entry_points() if entry.group == "fkat")
    return [f"FKAT_{name.upper()}" for name in core] + re.findall(r"^FKAT_\w+(?=  \(default)", plugins, re.MULTILINE)


def commands():
    found = []
    for command in re.findall(r"^    (\w+) ", fkat("--help"), re.MULTILINE):
        entries = re.findall(r"^  (\S.*?)(?:  |$)", fkat(command, "--help"), re.MULTILINE)
        words = [spelling.split()[0] for entry in entries for spelling in entry.split(", ")]
        found += [f"fkat {command} {word}".strip() for word in ["", *words]]
    return found


def keys(value, path):
    if isinstance(value, list):
        return [path, *(key for item in value for key in keys(item, f"{path}[]"))]
    if not isinstance(value, dict) or path.rpartition(".")[2] in KEYED_BY_THE_JOB:
        return [path]
    return [path, *(key for name, item in value.items() for key in keys(item, f"{path}.{name}"))]


class Eventful:
    """Fills the parts of the summary that are empty in most runs, and sees what a watcher is told."""

    @attrs.frozen
    class Options:
        told: Path = Path()

    def __init__(self, options):
        self.told = options.told

    @fkat_core.hookimpl
    def on_start(self, run):
        run.start_watcher([shutil.which("sh"), "-c", 'printf %s "$1" > "$0.part"; mv "$0.part" "$0"', str(self.told)])
        while not self.told.exists():
            time.sleep(0.01)
        run.add_finding(fkat_core.Finding("kind", "message"))
        run.warn("warning")
        run.request_stop("reason")

    @fkat_core.hookimpl
    def on_stop(self):
        raise ValueError("error")


def json_keys():
    with tempfile.TemporaryDirectory() as folder:
        told = Path(folder, "told.json")
        with contextlib.suppress(KeyError), FakeRun(folder, run_id="run"):
            raise KeyError("an earlier attempt")
        with FakeRun(folder, {"eventful": Eventful}, eventful={"told": told}, run_id="run") as run:
            run.simulate(5)
        documents = [("summary", json.loads(fkat("summary", path, "--json"))) for path in (FORMAT_1, run.folder)]
        documents.append(("compare", json.loads(fkat("compare", FORMAT_1, FORMAT_1, "--json"))))
        documents.append(("watcher", json.loads(told.read_text())))
    fields = [f"watcher.pulse_fields {name}" for name in documents[-1][1]["pulse_fields"]]
    return [key for name, document in documents for key in keys(document, name)] + fields


def surface():
    names, signatures = python_api()
    listed = {"names": names} | {part.__name__: part() for part in (hooks, entry_points, options, commands, json_keys)}
    return {part: sorted(set(found)) for part, found in listed.items()} | {"signatures": signatures}


if __name__ == "__main__":
    json.dump(surface(), sys.stdout, indent=0)
