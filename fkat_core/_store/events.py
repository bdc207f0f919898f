"""What the events of a journal stand for."""

from typing import Any, TypeVar

import attrs

T = TypeVar("T")


def from_event(cls: type[T], event: dict[str, Any]) -> T:
    return cls(**{name: event[name] for name in attrs.fields_dict(cls) if name in event})  # type: ignore[arg-type]


def standing_crash(events: list[dict[str, Any]]) -> dict[str, Any] | None:
    """The first that the process did not recover from. What follows a crash is only a consequence."""
    crashes: list[dict[str, Any]] = []
    for event in events:
        if event["event"] == "crash":
            crashes = [event] if event.get("corrects") else [*crashes, event]
        elif event["event"] == "recovered":
            crashes = [crash for crash in crashes if event.get("cause", crash["cause"]) != crash["cause"]]
    if any(event["event"] == "closing" and event.get("status") in ("finished", "stopped") for event in events):
        crashes = [crash for crash in crashes if crash["cause"] != "hang"]
    return crashes[0] if crashes else None
