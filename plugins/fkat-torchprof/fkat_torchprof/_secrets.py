"""Takes secrets out of a trace in the job's own process, the only one that knows its arguments and environment.

They get there as the names of annotations and as the inputs of operators.
"""

import re
from collections.abc import Iterator
from pathlib import Path

from fkat_core.toolkit import redact_json

_CHUNK = 200_000
_MOST_REMEMBERED = 20_000


def move_redacted(source: Path, target: Path, has_inputs: bool) -> None:
    scratch = source.with_suffix(".part")
    try:
        if has_inputs or _has_secrets(source):
            with scratch.open("wb") as writer:
                writer.writelines(redact_json(chunk, in_lists=has_inputs) for chunk in _chunks(source))
            scratch.replace(target)
        else:
            source.replace(target)
    finally:
        source.unlink(missing_ok=True)


def _has_secrets(trace: Path) -> bool:
    """Training waits for this. Steps repeat, so only a chunk with a new key and string is looked at closely."""
    harmless: set[bytes] = set()
    for chunk in _chunks(trace):
        if not harmless.issuperset(strings := re.findall(rb'"[^"]*+": ?"[^\n]*', chunk)):
            if redact_json(chunk, in_lists=False) != chunk:
                return True
            harmless.update(strings if len(harmless) < _MOST_REMEMBERED else ())
    return False


def _chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as reader:
        while chunk := reader.read(_CHUNK) + reader.readline():
            yield chunk
