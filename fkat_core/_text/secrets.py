"""Keeps credentials out of all that fkat writes, and leaves ordinary text as it is.

A secret is found by its look, which is the business of `secret_forms`, or because this process holds it: in its
arguments, its environment or its settings. One that it holds is hidden wherever it appears.

The `sitecustomize` of `fkat run` loads both modules into a Python that may be older and may lack fkat. So they have to
run on Python 3.8 with only the standard library.
"""

from __future__ import annotations

import functools
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple
from urllib.parse import quote, unquote

from .secret_forms import find_secrets, is_secret, looks_random

HIDDEN = "***"

_FLAG = re.compile(r"-[\w.-]+")
_NAMED = re.compile(r"(?:[\w.+-]+=)*?([\w.+-]+)=(?![\w.-]+=[^=])")  # `--lr=` and `--env=HF_TOKEN=`
_PATH_OF_URL = re.compile(r"""://[^\s/]+(/[^\s"']*)""")
_SHORTEST = 8
_SHORTEST_OF_LETTERS = 16

_declared: set[str] = set()


class _Argument(NamedTuple):
    """A word of a command line, which is `lead + value`. The name may come from the word before it."""

    lead: str
    name: str
    value: str


def redact(text: str) -> str:
    """The text without passwords and tokens.

    They are recognized by their place in a URL, by a name such as `password` before them, by their own form, or as the
    value of a variable or argument of this process that has such a name.
    """
    return _redact(text, held_secrets())


def _redact(text: str, held: tuple[str, ...]) -> str:
    spans = list(find_secrets(text))
    for secret in held:
        start = text.find(secret)
        while start >= 0:
            spans.append((start, start + len(secret)))
            start = text.find(secret, start + len(secret))
    return _hide(text, spans)


def redact_value(value: object, name: str = "") -> object:
    """A setting's value without secrets."""
    if isinstance(value, Mapping):
        return {key: redact_value(item, str(key)) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [redact_value(item, name) for item in value]
    if isinstance(value, str):
        is_named_key = name.strip("-").lower() == "key"
        return HIDDEN if is_named_key or is_secret(name, value) else redact(value)
    return value


def redact_data(value: object, name: str = "") -> object:
    """Plain data without secrets, in its text and its keys. It is quick for text that it has met before."""
    held = functools.cache(held_secrets)  # which numbers alone have no need of

    def walk(value: object, name: str) -> object:
        if value is None or isinstance(value, int | float):
            return value
        if isinstance(value, str):
            return _redact_named(value, name, held())
        if isinstance(value, list | tuple):
            return [walk(item, name) for item in value]
        if isinstance(value, dict):
            return {walk(key, ""): walk(item, str(key)) for key, item in value.items()}
        raise TypeError(f"a {type(value).__name__} is not plain data")

    return walk(value, name)


@functools.lru_cache(maxsize=8192)
def _redact_named(text: str, name: str, held: tuple[str, ...]) -> str:
    return HIDDEN if is_secret(name, text) else _redact(text, held)


def redact_command(command: Sequence[str]) -> list[str]:
    """A command line without secrets."""
    return [f"{lead}{redact_value(value, name)}" for lead, name, value in _arguments(command)]


def declare_secret(value: str) -> None:
    """Have this value hidden from now on, in all that this process and fkat's own helper processes write."""
    _declared.add(value)


def declare_secrets_in(value: object, name: str) -> None:
    """Declare whatever is secret in a setting's value."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            declare_secrets_in(item, str(key))
    elif isinstance(value, str):
        _declared.update(secrets_in(name, value))


def declare_secrets_of(command: Sequence[str], variables: Iterable[tuple[str, str]]) -> None:
    """Declare the secrets in another process's command line and environment."""
    _declared.update(_in_command(command), _in_named_values(variables))


def held_secrets() -> tuple[str, ...]:
    """The secrets that this process holds, in each spelling in which they may turn up."""
    # With `get`, as another thread may remove a variable meanwhile.
    environment = tuple((name, os.environ.get(name, "")) for name in os.environ)
    return _held(tuple(map(str, sys.argv)), environment, frozenset(_declared))


def secrets_as_variables() -> dict[str, str]:
    """Our secrets as environment variables for a helper process, which has neither our arguments nor `_declared`."""
    secrets = _declared | _in_command(sys.argv) | _given_at_start()
    numbered = enumerate(secrets)
    return {f"_FKAT_SECRET_{number}": secret for number, secret in numbered if secret.isprintable()}


def secrets_in(name: str, value: str) -> Iterator[str]:
    """What is secret in a named value: all of it, or some parts."""
    if is_secret(name, value):
        yield value
    for start, end in find_secrets(value):
        found = value[start:end]
        if not value.endswith("://", 0, start):
            yield found
        elif ":" in found or looks_random(found):
            # A user's name is in many paths, so only the password counts.
            yield found.split(":", 1)[-1]


def is_distinctive(secret: str) -> bool:
    """Whether a secret is long enough to search any text for. A short or plain word would match too much else."""
    return len(secret) >= (_SHORTEST_OF_LETTERS if secret.isalpha() else _SHORTEST)


def _hide(text: str, spans: Iterable[tuple[int, int]]) -> str:
    pieces: list[str] = []
    position = 0
    for start, end in sorted(spans):
        if start > position or not pieces:
            pieces += [text[position:start], HIDDEN]
        hidden_lines = text.count("\n", max(start, position), end)
        pieces.append("\n" * hidden_lines)  # so that source keeps its line numbers
        position = max(position, end)
    return "".join(pieces) + text[position:]


def _arguments(command: Sequence[str]) -> Iterator[_Argument]:
    previous = ""
    for word in map(str, command):
        flag = previous if _FLAG.fullmatch(previous) and not word.startswith("--") else ""
        named = None if is_secret(flag, word) else _NAMED.match(word)
        if named is None:
            yield _Argument("", flag, word)
        else:
            yield _split_argument(word, named)
        previous = word


def _split_argument(word: str, named: re.Match[str]) -> _Argument:
    """Split a word after the name that says whether its value is secret.

    In `--cookie=id=1` that is the first name, and in `--env=HF_TOKEN=1` the last.
    """
    first_name, _, rest = word.partition("=")
    if is_secret(first_name, rest):
        return _Argument(f"{first_name}=", first_name, rest)
    return _Argument(named[0], named[1], word[named.end() :])


def _in_command(command: Sequence[str]) -> set[str]:
    return _in_named_values((argument.name, argument.value) for argument in _arguments(command))


def _in_named_values(pairs: Iterable[tuple[str, str]]) -> set[str]:
    secrets: set[str] = set()
    for name, value in pairs:
        secrets.update(secrets_in(name, value))
    return secrets


@functools.lru_cache(maxsize=1)
def _given_at_start() -> frozenset[str]:
    """The secrets in the environment and command line with which this process started.

    A careful script takes a secret out of `os.environ` or `sys.argv` as it reads it.
    """
    try:
        with open("/proc/self/environ", "rb") as file:
            entries = os.fsdecode(file.read()).split("\0")
    except OSError:
        entries = []
    assignments = (entry.partition("=") for entry in entries)
    variables = [(name, value) for name, _, value in assignments]
    return frozenset(_in_named_values(variables) | _in_command(getattr(sys, "orig_argv", ())))


@functools.lru_cache(maxsize=1)
def _held(
    command: tuple[str, ...], environment: tuple[tuple[str, str], ...], declared: frozenset[str]
) -> tuple[str, ...]:
    secrets = _in_command(command) | _in_named_values(environment) | declared | _given_at_start()
    spellings: set[str] = set()
    for secret in secrets:
        for part in filter(is_distinctive, _parts(secret)):
            spellings.update(filter(is_distinctive, _spellings(part)))
    return tuple(sorted(spellings, key=len, reverse=True))


def _parts(secret: str) -> Iterator[str]:
    """The secret, and the pieces of it that programs take out: a header's token, a cookie's value, a URL's path."""
    yield secret.strip()
    for piece in re.split(r"[\s:;,=&?]", secret):
        if "/" not in piece and looks_random(piece):
            yield piece
    for path in _PATH_OF_URL.findall(secret):
        if re.search(r"\d.*\d", path):  # unlike /api/v1/alerts
            yield path
        yield from filter(looks_random, re.split(r"[/?]", path))


def _spellings(secret: str) -> set[str]:
    """The ways in which a secret may be written: as it is, URL-encoded or decoded, in a Python literal and in JSON."""
    in_url = quote(secret, safe="", errors="replace")
    in_path = in_url.replace("%2F", "/")
    in_python = repr(secret)[1:-1]
    in_json = json.dumps(secret)[1:-1]
    return {secret, in_url, in_path, unquote(secret), in_python, in_json}
