"""Durations and sizes, as people write and read them."""

import math
import re
import time
from datetime import timedelta

from fkat_core._text.messages import quote, unknown

TIME_UNITS = {
    name: seconds
    for seconds, names in {
        0.001: "ms millisecond milliseconds",
        1.0: "s sec secs second seconds",
        60.0: "m min mins minute minutes",
        3600.0: "h hr hrs hour hours",
        86400.0: "d day days",
    }.items()
    for name in names.split()
}
_SIZE_UNITS = {"b": 1.0} | {
    prefix + suffix: float(base**power)
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}
_AMOUNT = re.compile(r"\s*(\d+(?:\.\d*)?|\.\d+)\s*([a-z]+)\s*")


def parse_seconds(value: object) -> float:
    """`90`, `90s`, `1.5m`, `2 min`, `1h30m` or `01:30:00`."""
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, str) and ":" in value:
        if clock := re.fullmatch(r"(?:(\d{1,4})-)?(\d{1,6}):(\d\d):(\d\d)", value.strip()):
            days, hours, minutes, seconds = (int(part or 0) for part in clock.groups())
            return float(((days * 24 + hours) * 60 + minutes) * 60 + seconds)
        raise ValueError("this could be hours and minutes, or minutes and seconds. Write 1h30m or 01:30:00")
    return _amount(value, TIME_UNITS, "a duration such as 30s, 5m or 1h30m")


def parse_bytes(value: object) -> int:
    """`4096`, `500MB` or `2 GiB`."""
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
    for unit, size, limit in (("µs", 1e-6, 999.5), ("ms", 1e-3, 999.5), ("s", 1, 120), ("min", 60, 120)):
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
    """In the reader's time zone."""
    try:
        return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))
    except (ValueError, OverflowError, OSError):
        return "unknown"
