"""What fkat says to people: safe for a terminal, and free of credentials."""

import contextlib
import os
import re
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from fkat_core._text.secrets import redact

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_LAST_WORDS = {
    "fix": "Fix it before you restart.",
    "retry": "Restart the job.",
    "replace_node": "Restart the job on another node.",
}


class SettingsError(ValueError):
    """A setting is wrong. The message names its source, its value and the nearest valid choice."""


class StandAside(Exception):
    """Raised by a plugin that has nothing to do, without being at fault.

    From `on_start` it retires the plugin for this run; from any other hook it skips that call.
    A message, if there is one, is shown once.
    """


class NoDestination(StandAside):
    """Raised by a sink that has nowhere to deliver for now, as when the script has not opened its tracker's run.

    The record waits in the run folder, and `flush_sink` is called with no batch until it stops raising this.
    The job's exit does not wait, and `fkat sync` can deliver the record afterwards.

    From `on_start` it leaves the sink switched off, and that hook is tried again every second on another thread.
    """


class Rejected(Exception):
    """Raised by a sink whose destination will never take what it was given. That is skipped, with a warning."""


def printable(text: object) -> str:
    """The text with terminal control characters spelt out."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], str(text))


def say(message: str) -> None:
    write_to_stderr(f"fkat: {printable(redact(message))}\n")


def write_to_stderr(text: str) -> None:
    """Write to standard error, and ignore any failure.

    It avoids `logging`, as a script's own log set-up must neither hide nor repeat our few lines.
    """
    with contextlib.suppress(OSError, ValueError, AttributeError, RuntimeError):
        stream = sys.__stderr__
        if stream is not sys.stderr or stream is None:
            sys.stderr.write(text)
            sys.stderr.flush()
        else:
            # What stayed in the stream's buffer after an error would turn the job's exit status into 120.
            os.write(stream.fileno(), text.encode(stream.encoding, "backslashreplace"))


def describe(error: BaseException) -> str:
    try:
        text = str(error).strip()
    except Exception:
        text = ""
    return redact(f"{type(error).__name__}: {text}" if text else type(error).__name__)


def name_step(number: int, stage: str | None) -> str:
    """`step 24`, or `validation batch 17`."""
    return f"step {number}" if stage in (None, "train") else f"{stage} batch {number}"


def name_trial(number: int, step: int | None) -> str:
    """`trial 2`, or `trial 2, at its step 5`."""
    return f"trial {number}" + (f", at its step {step}" if step else "")


def quote(value: object) -> str:
    text = redact(str(value)[:4000])
    return f'"{text[:117]}..."' if len(text) > 120 else f'"{text}"'


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    import difflib

    matches = difflib.get_close_matches(word[:100], list(choices), cutoff=cutoff)
    with_swapped_letters = [match for match in matches if sorted(match) == sorted(word)]
    return next(iter(with_swapped_letters + matches), None)


def unknown(kind: str, word: str, choices: Iterable[str]) -> str:
    """`unknown word "evry". Did you mean "every"?`, or all the choices when none is near."""
    choices = sorted(choices)
    match = nearest(word, choices)
    if match:
        hint = f'Did you mean "{match}"?'
    elif choices:
        hint = f"Choose from {', '.join(choices)}."
    else:
        hint = "There are none."
    return f"unknown {kind} {quote(word)}. {hint}"


def list_ranks(ranks: Iterable[int]) -> str:
    """The ranks as ranges, such as `0-2,5`."""
    present = set(ranks)
    firsts = sorted(rank for rank in present if rank - 1 not in present)
    lasts = sorted(rank for rank in present if rank + 1 not in present)
    spans = zip(firsts, lasts, strict=True)
    return ",".join(f"{first}" if first == last else f"{first}-{last}" for first, last in spans)


def name_samples(indices: Iterable[int], most: int = 8) -> str:
    """`sample 7`, `samples 32 to 63`, or `samples 9, 4, 17 and 29 more`."""
    indices = list(indices)
    if len(indices) == 1:
        return f"sample {indices[0]}"
    if len(indices) > 2 and indices == list(range(indices[0], indices[0] + len(indices))):
        return f"samples {indices[0]} to {indices[-1]}"
    words = [str(index) for index in indices[:most]]
    if len(indices) > most:
        words.append(f"{len(indices) - most:,} more")
    return f"samples {', '.join(words[:-1])} and {words[-1]}"


def name_ranks(ranks: Iterable[int]) -> str:
    """`rank 3`, or `ranks 0-2,5`."""
    ranks = list(ranks)
    noun = "ranks" if len(ranks) > 1 else "rank"
    return f"{noun} {list_ranks(ranks)}"


def what_to_do(crash: Mapping[str, Any]) -> str:
    """The advice for the summary's `crash`, ending with an instruction."""
    if crash.get("suspects"):
        suspects = name_ranks(crash["suspects"])
        return (
            f"Copy the run folder of the node with {suspects} over this one, and look again. "
            "If there is none, check whether that node is still up."
        )
    return f"{crash['advice']} {_LAST_WORDS.get(crash['action'], '')}".strip()
