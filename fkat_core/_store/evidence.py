"""What a plugin has measured, kept in the run folder for its checks.

The file is a log of changes, so that a change costs one small write. It is rewritten once most of it is out of date.
"""

import functools
import itertools
import json
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from fkat_core._store import layout
from fkat_core._store.writer import Writer
from fkat_core._system.files import write_atomically
from fkat_core._text.messages import quote
from fkat_core._text.secrets import redact_data
from fkat_core._text.units import format_bytes

Merge = Callable[[Any, Any], Any]

_SEGMENTS = 4  # a plugin's evidence may take as many bytes as this many segments of steps
_FEWEST_POINTS = 8
_SLACK = 64_000  # bytes that may be out of date, however little is kept


class _Point(NamedTuple):
    """A point of a series, and how many of those that were appended it stands for."""

    text: bytes
    weight: int


class Evidence:
    """One plugin's measurements in this process, from `run.evidence()`. It is safe on any thread.

    Values are plain data: None, booleans, numbers, text, lists and dicts. They come back as from JSON, so a tuple
    is a list and a dict's keys are text. Anything else raises TypeError. Secrets in text are hidden, and so is all text
    under a name such as `password` or `token`.
    """

    def __init__(self, writer: Writer, plugin: str) -> None:
        self._writer = writer
        self._plugin = plugin
        self._room = _SEGMENTS * writer.segment_bytes
        self._lock = threading.RLock()
        self._values: dict[str, bytes] = {}
        self._series: dict[str, list[_Point]] = {}
        self._sizes: dict[str, int] = {}
        self._kept_bytes = 0
        self._file_bytes = 0
        self._file_is_behind = False

    def put(self, key: str, value: object, erase: bool = False) -> None:
        """Keep a value, in place of the one that this key had. It is in the file when this returns.

        The earlier value stays in the file for a while, unless you `erase` it, which writes the whole file anew.
        """
        if self._writer.is_forked():
            return
        text = _encode(value, key)
        line = _line(key, "value", text)
        with self._lock:
            if self._values.get(key) != text and self._resize(key, len(line)):
                if erase and (key in self._values or key in self._series):
                    self._file_is_behind = True
                self._series.pop(key, None)
                self._values[key] = text
                self._write(line)

    def append(self, key: str, point: object, limit: int = 256, merge: Merge | None = None) -> None:
        """Add a point to the list under this key, which thins itself so that it never has more than `limit`.

        The newest quarter of the limit stays as it is, and older points stay spread over the whole run. Of two
        neighbours the earlier is kept, or else what `merge(earlier, later)` returns, such as their sum.
        """
        if limit < _FEWEST_POINTS:
            raise ValueError(f"the limit of a series must be at least {_FEWEST_POINTS}, not {limit}")
        if self._writer.is_forked():
            return
        text = _encode(point, key)
        line = _line(key, "point", text)
        with self._lock:
            if key in self._values:
                raise ValueError(f"the evidence {quote(key)} has a value, and is no series")
            points = self._series.get(key, [])
            is_full = self._kept_bytes + len(line) > self._room
            if len(points) >= limit or (is_full and len(points) >= _FEWEST_POINTS):
                self._thin(key, merge)
            if self._resize(key, self._sizes.get(key, 0) + len(line)):
                self._series.setdefault(key, []).append(_Point(text, 1))
                self._write(line)

    def read(self) -> dict[str, Any]:
        """A copy of all that is kept, as a check gets it."""
        with self._lock:
            texts = self._texts()
        return {key: json.loads(text) for key, text in texts.items()}

    def _texts(self) -> dict[str, bytes]:
        return self._values | {key: _as_list(points) for key, points in self._series.items()}

    def _resize(self, key: str, size: int) -> bool:
        """Count this many bytes for the key. False, after a warning, if there is no room for them."""
        kept = self._kept_bytes - self._sizes.get(key, 0) + size
        if kept > self._room:
            room = format_bytes(self._room)
            self._writer.warn(f"{self._plugin}: evidence is left out, as it may keep {room}.")
            return False
        self._kept_bytes = kept
        self._sizes[key] = size
        return True

    def _thin(self, key: str, merge: Merge | None) -> None:
        """Make the series a quarter shorter, by joining the older neighbours that stand for the fewest points."""
        points = list(self._series[key])
        quarter = len(points) // 4
        for _ in range(quarter):
            weights = [point.weight for point in points[:-quarter]]
            together = [earlier + later for earlier, later in itertools.pairwise(weights)]
            index = together.index(min(together))
            text = points[index].text
            if merge:
                merged = merge(json.loads(text), json.loads(points[index + 1].text))
                text = _encode(merged, key)
            points[index : index + 2] = [_Point(text, together[index])]
        line = _line(key, "value", _as_list(points))
        if self._resize(key, len(line)):
            self._series[key] = points
            self._write(line)

    def _write(self, line: bytes) -> None:
        if self._writer.closed:
            return
        path = self._writer.folder / layout.evidence_name(self._plugin)
        is_mostly_stale = self._file_bytes + len(line) > 2 * self._kept_bytes + _SLACK
        try:
            if self._file_is_behind or is_mostly_stale:
                lines = b"".join(_line(key, "value", text) for key, text in self._texts().items())
                write_atomically(path, lines)
                self._file_bytes = len(lines)
            else:
                with path.open("ab") as file:
                    self._file_bytes += file.write(line)
        except OSError as error:
            self._file_is_behind = True
            self._writer.cannot_write(error)
        else:
            self._file_is_behind = False


def _encode(value: object, key: str) -> bytes:
    return json.dumps(redact_data(value, key), separators=(",", ":")).encode()


@functools.lru_cache(maxsize=1024)
def _encode_key(key: str) -> bytes:
    return _encode(key, "")


def _line(key: str, field: str, text: bytes) -> bytes:
    return b'{"key":%s,"%s":%s}\n' % (_encode_key(key), field.encode(), text)


def _as_list(points: list[_Point]) -> bytes:
    return b"[%s]" % b",".join(point.text for point in points)
