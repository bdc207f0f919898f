"""Takes secrets out of JSON that is too large to parse while training waits, such as a profiler's trace.

It is read twice. The first pass finds the secrets, and looks closely only at strings that it has not seen before. The
second, which few traces need, hides each of them in the whole file, whatever name a copy stands under.
"""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path

from fkat_core._text.secrets import HIDDEN, held_secrets, is_distinctive, redact, secrets_in

_STRING = rb'"([^"\\\n]*+(?:\\.[^"\\\n]*+)*+)"(?!:)'
_NAMED_STRING = re.compile(rb'"([^"\n]*+)": ?' + _STRING)
_ANY_STRING = re.compile(rb'(?:"([^"\n]*+)": ?|[\[,]\s*+)' + _STRING)
# Taking the rest of the line is twice as fast as finding where the string ends.
_FROM_A_NAMED_STRING_ON = re.compile(rb'"[^"]*+": ?"[^\n]*')
_NUMBER = re.compile(r"[\d.eE+-]+")
_ENDS_OF_EVENTS = (b"},\n", b'},{"', b'}, {"')
_CHUNK = 200_000
_MOST_REMEMBERED = 20_000
_MOST_VALUES = 100  # each costs a search of the whole file
_SHORTEST_COPY = 6  # a shorter string may equal a secret by chance, as "X" does


def redact_json(text: bytes, in_lists: bool = True) -> bytes:
    """A piece of JSON without its secrets. The piece must not begin or end inside a string.

    With `in_lists=False`, strings in lists are not examined, which is three times as fast.
    """
    search = _Search(in_lists)
    search.read(text)
    return search.hide(text)


def move_redacted(
    source: Path,
    target: Path,
    in_lists: bool = True,
    skip: re.Pattern[bytes] | None = None,
) -> None:
    """Move a JSON file, and take its secrets out. Call it in the job's process, as no other knows them all.

    Two arguments save time: strings `in_lists`, and whatever `skip` matches, can be left out of the search.
    """
    scratch = source.with_suffix(".redacted")
    try:
        search = _Search(in_lists, skip)
        for chunk in _chunks(source):
            search.read(chunk)
        if search.has_found:
            with scratch.open("wb") as file:
                file.writelines(map(search.hide, _chunks(source)))
            scratch.replace(target)
        else:
            source.replace(target)
    finally:
        source.unlink(missing_ok=True)
        scratch.unlink(missing_ok=True)


class _Search:
    """Gathers the secrets of a JSON text from its pieces, and then hides them in any piece."""

    def __init__(self, in_lists: bool, skip: re.Pattern[bytes] | None = None) -> None:
        self._in_lists = in_lists
        self._skip = skip
        self._held = [_escaped(held) for held in held_secrets() if not _NUMBER.fullmatch(held)]
        self._seen: set[tuple[bytes, bytes]] = set()
        self._values: set[bytes] = set()  # hidden wherever they are
        # What replaces a string under its own name, and what replaces a copy of it under any other.
        self._strings: dict[tuple[bytes, bytes], bytes] = {}
        self._copies: dict[bytes, bytes] = {}

    @property
    def has_found(self) -> bool:
        return bool(self._values or self._strings)

    def read(self, text: bytes) -> None:
        if self._skip is not None:
            text = self._skip.sub(b"", text)
        if not self._in_lists:
            text = b"\n".join(set(_FROM_A_NAMED_STRING_ON.findall(text)))
        # Also outside sound strings, as profilers do not always escape the quotes in a name.
        self._values.update(secret for secret in self._held if secret in text)
        pattern = _ANY_STRING if self._in_lists else _NAMED_STRING
        new = set(pattern.findall(text)) - self._seen
        if len(self._seen) < _MOST_REMEMBERED:
            self._seen |= new
        lines = {pair: _as_assignment(*pair) for pair in new}
        together = "\n".join(lines.values())
        # Secrets are rare, so mostly this one call is all.
        if together and redact(together) != together:
            for (name, string), line in lines.items():
                self._examine(name, string, line)

    def hide(self, text: bytes) -> bytes:
        if len(self._strings) > _MOST_VALUES or any(string in text for _, string in self._strings):
            text = _ANY_STRING.sub(self._replace, text)
        for value in sorted(self._values.union(self._held), key=len, reverse=True):
            text = text.replace(value, HIDDEN.encode())
        return text

    def _examine(self, name: bytes, string: bytes, line: str) -> None:
        redacted = redact(line)
        if redacted == line:
            return
        replacement = _escaped(redacted.partition("=")[2])
        self._strings[name, string] = replacement
        if len(string) >= _SHORTEST_COPY:
            self._copies[string] = replacement
        for secret in secrets_in("", line):
            is_searchable = is_distinctive(secret) and not _NUMBER.fullmatch(secret)
            if is_searchable and len(self._values) < _MOST_VALUES:
                self._values.add(_escaped(secret))

    def _replace(self, match: re.Match[bytes]) -> bytes:
        name, string = match.groups(b"")
        replacement = self._strings.get((name, string)) or self._copies.get(string)
        if replacement is None:
            return match[0]
        return match[0].removesuffix(string + b'"') + replacement + b'"'


def _chunks(path: Path) -> Iterator[bytes]:
    """The file in pieces, which are cut between events and not at the ends of lines, as some traces are one line."""
    rest = b""
    with path.open("rb") as file:
        while more := file.read(_CHUNK):
            text = rest + more
            end = _end_of_last_event(text)
            yield text[:end]
            rest = text[end:]
    yield rest


def _end_of_last_event(text: bytes) -> int:
    end = 0
    for mark in _ENDS_OF_EVENTS:
        end = max(end, text.rfind(mark, end) + 1)
    return end


def _as_assignment(name: bytes, string: bytes) -> str:
    value = string.decode(errors="replace")
    if "\\" in value:
        with contextlib.suppress(ValueError):
            value = json.loads(f'"{value}"', strict=False)
    return f"{name.decode(errors='replace').replace('=', ' ')}={value}"


def _escaped(text: str) -> bytes:
    return json.dumps(text, ensure_ascii=False)[1:-1].encode(errors="backslashreplace")
