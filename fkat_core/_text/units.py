"""Durations and sizes, as people write and read them."""

import math
import re
import time
from datetime import timedelta

from fkat_core._text.messages import quote, unknown

TIME_UNITS = {
    **dict.fromkeys(["ms", "millisecond", "milliseconds"], 0.001),
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1.0),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60.0),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], 3600.0),
    **dict.fromkeys(["d", "day", "days"], 86400.0),
}
_SIZE_UNITS = {
    "b": 1.0,
    **dict.fromkeys(["k", "kb"], 1e3),
    **dict.fromkeys(["m", "mb"], 1e6),
    **dict.fromkeys(["g", "gb"], 1e9),
    **dict.fromkeys(["t", "tb"], 1e12),
    **dict.fromkeys(["ki", "kib"], 2.0**10),
    **dict.fromkeys(["mi", "mib"], 2.0**20),
    **dict.fromkeys(["gi", "gib"], 2.0**30),
    **dict.fromkeys(["ti", "tib"], 2.0**40),
}
# A unit to show, its seconds, and the amount from which the next unit takes over
_SHOWN_TIME_UNITS = (("µs", 1e-6, 999.5), ("ms", 1e-3, 999.5), ("s", 1, 120), ("min", 60, 120))
_CLOCK = re.compile(r"(?:(\d{1,4})-)?(\d{1,6}):(\d\d):(\d\d)")
_AMOUNT = re.compile(r"\s*(\d+(?:\.\d*)?|\.\d+)\s*([a-z]+)\s*")


def parse_seconds(value: object) -> float:
    """The seconds in a duration such as `90`, `90s`, `1.5m`, `2 min`, `1h30m` or `01:30:00`."""
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, str) and ":" in value:
        return _parse_clock(value)
    return _amount(value, TIME_UNITS, "a duration such as 30s, 5m or 1h30m")


def _parse_clock(text: str) -> float:
    """`01:30:00`, or with days as SLURM writes them: `2-01:30:00`."""
    clock = _CLOCK.fullmatch(text.strip())
    if not clock:
        problem = "this could be hours and minutes, or minutes and seconds."
        raise ValueError(f"{problem} Write 1h30m or 01:30:00")
    days, hours, minutes, seconds = (int(part or 0) for part in clock.groups())
    return timedelta(days=days, hours=hours, minutes=minutes, seconds=seconds).total_seconds()


def parse_bytes(value: object) -> int:
    """The bytes in a size such as `4096`, `500MB` or `2 GiB`."""
    return int(_amount(value, _SIZE_UNITS, "a size such as 500MB or 2GiB"))


def _amount(value: object, units: dict[str, float], expected: str) -> float:
    text = str(value).strip().lower()
    try:
        total = float(text)
    except ValueError:
        if not text or len(text) > 100 or _AMOUNT.sub("", text):
            raise ValueError(f"expected {expected}, not {quote(value)}") from None
        total = 0.0
        for number, unit in _AMOUNT.findall(text):
            if unit not in units:
                raise ValueError(unknown("unit", unit, units)) from None
            total += float(number) * units[unit]
    if not math.isfinite(total) or total < 0:
        raise ValueError(f"expected {expected}, not {quote(value)}")
    return total


def format_seconds(seconds: float) -> str:
    """`104 ms`, `2.31 s`, `14.2 min`: three digits in the unit that suits."""
    for unit, size, limit in _SHOWN_TIME_UNITS:
        if abs(seconds) / size < limit:
            return f"{seconds / size:.3g} {unit}" if seconds else "0 s"
    return f"{seconds / 3600:,.1f} h"


def format_bytes(count: float) -> str:
    """`950 MB`, `1.2 GB`: three digits in the unit that suits."""
    for unit in ("B", "kB", "MB", "GB"):
        if abs(count) < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def format_date(seconds: float) -> str:
    """A timestamp as `2027-01-31 14:05` in the local time zone, or `unknown` if it is out of range."""
    try:
        return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))
    except (ValueError, OverflowError, OSError):
        return "unknown"
