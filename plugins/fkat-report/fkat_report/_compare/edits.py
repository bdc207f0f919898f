"""The lines of the user's code and configuration that differ between two runs."""

import difflib
from collections.abc import Iterator
from typing import Any, NamedTuple

from fkat_core import redact
from fkat_report._compare.record import Record
from fkat_report._recording import source
from fkat_report._recording.source import KeptFile

_HIDDEN = "***"


class _Line(NamedTuple):
    """A line of a file that was kept."""

    number: int
    text: str


def edits(a: Record, b: Record) -> list[dict[str, Any]] | None:
    """For each file that differs: its `path`, its changed `lines` and a `note`. None unless both kept their code."""
    before = _kept_files(a)
    after = _kept_files(b)
    if not (before and after):
        return None
    found = [_edit(before[name], after[name]) for name in after if name in before]
    # A run that has not finished may not have come to an import.
    if a.summary["status"] == "finished":
        found += _only_in("B", after, before)
    if b.summary["status"] == "finished":
        found += _only_in("A", before, after)
    return [edit for edit in found if edit]


def _only_in(
    side: str,
    own: dict[str, KeptFile],
    others: dict[str, KeptFile],
) -> list[dict[str, Any]]:
    paths = [file["path"] for name, file in own.items() if name not in others]
    return [{"path": path, "lines": [], "note": f"only {side} loaded it"} for path in paths]


def _kept_files(record: Record) -> dict[str, KeptFile]:
    files = {}
    for key, value in record.evidence(source.PLUGIN).items():
        match value:
            case {
                "path": str(path),
                "text": str() | None as text,
                "digest": digest,
                "is_newer": bool(is_newer),
            }:
                if key.startswith(source.FILE_PREFIX):
                    hashes = value.get("hashes")
                    files[key] = KeptFile(path=path, text=text, digest=digest, hashes=hashes, is_newer=is_newer)
    return files


def _edit(a: KeptFile, b: KeptFile) -> dict[str, Any] | None:
    if a["text"] is None or b["text"] is None:
        if a["digest"] and b["digest"] and a["digest"] != b["digest"]:
            return {"path": b["path"], "lines": [], "note": "changed, and too large to keep"}
        return None
    lines = list(_changed_lines(_lines_of(a["text"]), _lines_of(b["text"])))
    notes = []
    if a["hashes"] and b["hashes"] and a["hashes"] != b["hashes"]:
        notes.append("a hash in it has changed")
    if not (lines or notes):
        return None
    late = " and ".join(side for side, file in (("A", a), ("B", b)) if file["is_newer"])
    if late:
        notes.append(f"written after {late} began, so this may not be what ran")
    return {"path": b["path"], "lines": lines, "note": "; ".join(notes) or None}


def _lines_of(text: str) -> list[str]:
    return [line.rstrip() for line in redact(text).split("\n")]


def _changed_lines(a: list[str], b: list[str]) -> Iterator[dict[str, Any]]:
    for change, start_a, end_a, start_b, end_b in difflib.SequenceMatcher(None, a, b).get_opcodes():
        if change == "equal":
            continue
        removed = _numbered(a, start_a, end_a)
        added = _numbered(b, start_b, end_b)
        if len(removed) == len(added):
            pairs = list(zip(removed, added, strict=True))
            pairs = [(old, new) for old, new in pairs if not _may_be_alike(old.text, new.text)]
            removed = [old for old, _ in pairs]
            added = [new for _, new in pairs]
        yield from ({"run": "a", "number": number, "text": text} for number, text in removed)
        yield from ({"run": "b", "number": number, "text": text} for number, text in added)


def _numbered(lines: list[str], start: int, end: int) -> list[_Line]:
    return [_Line(number, text) for number, text in enumerate(lines[start:end], start + 1) if text]


def _may_be_alike(a: str, b: str) -> bool:
    """Whether two lines may be the same, but for a secret that is hidden in only one of them.

    Only one run may have known that it is a secret, and showing the other's line would give it away.
    """
    return _hides_part_of(a, b) or _hides_part_of(b, a)


def _hides_part_of(hiding: str, other: str) -> bool:
    start, is_hiding, _ = hiding.partition(_HIDDEN)
    end = hiding.rpartition(_HIDDEN)[2]
    is_between = bool(is_hiding) and other.startswith(start) and other.endswith(end)
    return hiding == other or (is_between and _HIDDEN not in other)
