"""Lists and counts, as the findings word them."""

from collections.abc import Sequence


def listed(names: Sequence[str], limit: int = 4) -> str:
    """`a, b and c`, or `a, b, c and 7 more`."""
    shown = [*names[: limit - 1], f"{len(names) - limit + 1:,} more"] if len(names) > limit else list(names)
    return " and ".join(filter(None, [", ".join(shown[:-1]), shown[-1]]))


def counted(count: int, noun: str, singular: str = "", plural: str = "") -> str:
    """`1 parameter gets`, or `4 parameters get`."""
    return (f"1 {noun} {singular}" if count == 1 else f"{count:,} {noun}s {plural}").strip()
