"""All that a program can ask about a function, but for its `type`, in which a proxy may differ."""

import contextlib
import copy
import inspect
import pickle
import pkgutil
import re
import sys
import warnings
import zlib
from pathlib import Path

from differential.introspection.inventory import stored

ATTRIBUTES = ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__", "__annotations__")
CODE_ATTRIBUTES = ("co_name", "co_varnames", "co_argcount", "co_filename", "co_firstlineno")
QUESTIONS = {
    **{name: lambda function, name=name: getattr(function, name) for name in ATTRIBUTES},
    "__code__": lambda function: [getattr(function.__code__, name) for name in CODE_ATTRIBUTES],
    "has __wrapped__": lambda function: hasattr(function, "__wrapped__"),
    "signature": inspect.signature,
    "signature without follow_wrapped": lambda function: inspect.signature(function, follow_wrapped=False),
    "getfullargspec": inspect.getfullargspec,
    "isfunction": inspect.isfunction,
    "isbuiltin": inspect.isbuiltin,
    "ismethod": inspect.ismethod,
    "isgeneratorfunction": inspect.isgeneratorfunction,
    "getsource": lambda function: source_digest(function),
    "pickle": lambda function: pickle.loads(pickle.dumps(function)) is function,
    "copy": lambda function: copy.copy(function) is function,
    "deepcopy": lambda function: copy.deepcopy(function) is function,
}
BOUND_QUESTIONS = ("__name__", "__code__", "signature", "getfullargspec", "ismethod")
UNKNOWN_KEYWORD = {"no_such_option": None}


def answer(question, *arguments, **options):
    """Its result or its error, as text that holds no address."""
    try:
        text = repr(question(*arguments, **options))
    except Exception as error:
        text = f"{type(error).__name__}: {error}"
    return re.sub(r"0x[0-9a-f]+", "0x", text)


def is_refused(function, options):
    """Whether a call with only these options cannot get as far as the function's body."""
    try:
        inspect.signature(function).bind(**options)
    except TypeError:
        return True
    except ValueError:  # a function in C without a signature
        return bool(options)
    return False


def ask(name, aliases):
    """The answers for one function, by question."""
    try:
        function = pkgutil.resolve_name(name)
    except AttributeError:  # only the other side has it
        return {}
    answers = {label: answer(question, function) for label, question in QUESTIONS.items()}
    answers["is itself when read again"] = answer(lambda: pkgutil.resolve_name(name) is function)
    answers["is its aliases"] = [alias for alias in aliases if answer(is_same, name, alias) == "True"]
    for label, options in (("no arguments", {}), ("an unknown keyword", UNKNOWN_KEYWORD)):
        if callable(function) and is_refused(function, options):
            answers[f"a call with {label}"] = answer(function, **options)
    if "." in name.partition(":")[2] and inspect.isfunction(function):
        method = bind(name, function)
        answers |= {f"{label}, when bound": answer(QUESTIONS[label], method) for label in BOUND_QUESTIONS}
    if levels := stack_levels(function):
        answers["warns at"] = answer(warning_locations, function, levels)
    return answers


def source_digest(function):
    try:
        return zlib.crc32(inspect.getsource(function).encode())
    except TypeError:  # its text names `type(function)`, which alone may differ
        return "it has no source"


def stack_levels(function):
    """Those of the warnings in its source."""
    return sorted(set(map(int, re.findall(r"stacklevel=(\d+)", answer(inspect.getsource, function)))))


class Placeholder:
    """Stands in for an argument that will not be used."""


class BodyReachedError(Exception):
    pass


def warning_locations(function, levels):
    """Where warnings from the function's body would point. A tracer raises them, and lets none of the body run."""
    body = inspect.unwrap(function).__code__
    parameters = inspect.signature(function).parameters.values()
    required = [each for each in parameters if each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD]

    def warn_on_entry(frame, event, argument):
        if frame.f_code is body:
            for level in levels:
                warnings.warn("from the body", stacklevel=level + 1)
            raise BodyReachedError

    earlier_tracer = sys.gettrace()
    with warnings.catch_warnings(record=True) as caught, contextlib.suppress(BodyReachedError):
        warnings.simplefilter("always")
        sys.settrace(warn_on_entry)
        try:
            function(*(Placeholder() for _ in required))
        finally:
            sys.settrace(earlier_tracer)
    return [f"{Path(warning.filename).name}:{warning.lineno}" for warning in caught]


def is_same(name, alias):
    return stored(name) is stored(alias)


def bind(name, function):
    """As reading the method from an instance does. No instance of its own class is needed for that."""
    try:
        descriptor = stored(name)
    except KeyError:  # it is inherited
        descriptor = function
    return descriptor.__get__(Placeholder(), Placeholder)
