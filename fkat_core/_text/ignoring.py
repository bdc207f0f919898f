"""Which findings the user has asked not to hear of: by a rule in the settings, or by a comment on the line."""

import os
import re
from collections.abc import Iterable

_RULE = re.compile(r"(?P<kind>[^@:]+?)(?:\s*@\s*(?P<file>.+?)(?:\s*:\s*(?P<line>\d+))?)?")
_LOCATION = re.compile(r"(?P<file>.*?)(?::(?P<line>\d+))?", re.DOTALL)
_COMMENT = re.compile(r"#\s*fkat\s*:\s*ignore\s*\[(?P<kinds>[^\]]*)\]", re.IGNORECASE)


def parse_rule(value: object) -> str:
    """Check a rule of the form `KIND`, `KIND@FILE` or `KIND@FILE:LINE`, and return it in its standard spelling."""
    rule = _RULE.fullmatch(value.strip()) if isinstance(value, str) else None
    if rule is None:
        examples = "as in input_bound, or one with its place: slow_step@train.py:41"
        raise ValueError(f"expected a kind of finding, {examples}")
    text = spelled_as_a_kind(rule["kind"])
    if rule["file"]:
        text += f"@{os.path.normpath(rule['file'])}"
    if rule["line"]:
        text += f":{int(rule['line'])}"
    return text


def spelled_as_a_kind(text: str) -> str:
    return re.sub(r"[-\s]+", "_", text.strip().lower())


def kind_of(rule: str) -> str:
    return rule.partition("@")[0]


def is_ignored(rules: Iterable[str], kind: str, location: object, source: object) -> bool:
    """Whether a rule, or a comment in its line's `source`, ignores a finding of this kind at this location."""
    kind = spelled_as_a_kind(kind)
    places = [rule.partition("@")[2] for rule in rules if kind_of(rule) == kind]
    if any(_covers(place, str(location or "")) for place in places):
        return True
    comment = _COMMENT.search(str(source))
    return comment is not None and kind in map(spelled_as_a_kind, comment["kinds"].split(","))


def _covers(place: str, location: str) -> bool:
    if not place:
        return True
    wanted_file, wanted_line = _split(place)
    file, line = _split(location)
    return wanted_line in (None, line) and _is_same_file(wanted_file, file)


def _split(location: str) -> tuple[str, str | None]:
    parts = _LOCATION.fullmatch(location)
    assert parts
    return parts["file"], parts["line"]


def _is_same_file(wanted: str, file: str) -> bool:
    """Whether a rule's path names a finding's file. It may be just the end of that path, or its absolute form."""
    if os.path.isabs(wanted) and not os.path.isabs(file):
        return wanted.endswith(f"/{file}")
    return file == wanted or file.endswith(f"/{wanted}")
