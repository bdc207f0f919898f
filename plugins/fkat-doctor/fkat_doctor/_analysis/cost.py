"""What a fault has cost: whether that is worth a finding, and how it is said."""

from fkat_core import format_seconds

# In seconds. While the job runs more is asked, as more evidence may yet come.
_LEAST_COST = 2.0
_LEAST_FINAL_COST = 0.2
_LEAST_LASTING_COST = 10.0
_LEAST_FINAL_LASTING_COST = 0.5


def is_worth_telling(seconds: float | None, final: bool) -> bool:
    return (seconds or 0) >= (_LEAST_FINAL_COST if final else _LEAST_COST)


def has_lasted(seconds: float | None, final: bool) -> bool:
    """Likewise, for a fault that a healthy job may seem to have for a while."""
    return (seconds or 0) >= (_LEAST_FINAL_LASTING_COST if final else _LEAST_LASTING_COST)


def saving(seconds: float, whole: float, at_most: bool = False) -> str:
    """The sentence that ends a piece of advice."""
    amount = f"{'up to' if at_most else 'about'} {format_seconds(seconds)}"
    share = min(seconds / whole, 0.99)
    return f"That would have saved {amount} so far, or {share:.0%} of {format_seconds(whole)} of training."
