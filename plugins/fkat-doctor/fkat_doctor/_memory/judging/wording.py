"""Words that the findings about memory share."""

from collections.abc import Sequence
from typing import Any

from fkat_doctor._memory.facts import Allocation, Keeper, Line


def where(line: Line | None) -> dict[str, Any]:
    """A Finding's fields for a line."""
    return line._asdict() if line else {}


def what_it_keeps(keeper: Keeper, each: str = "step") -> str:
    if "figures" in keeper.traits:
        return f"pyplot keeps every figure until it is closed, and {keeper.length:,} are open so far."
    if "graphs" in keeper.traits:
        return f"The variable `{keeper.name}` keeps each {each}'s graph."
    return f"The variable `{keeper.name}` keeps it, in {keeper.length:,} items so far."


def how_to_keep_less(keeper: Keeper) -> str:
    if "figures" in keeper.traits:
        return "Call plt.close() on each figure once it has been saved or logged. plt.clf() leaves it open."
    if "graphs" in keeper.traits:
        return f"Put .item() or .detach() on what goes into `{keeper.name}`, and evaluate under torch.no_grad()."
    if "bounded" in keeper.traits:
        return f"Lower the bound on `{keeper.name}`, or keep less in each of its items."
    return f"Empty `{keeper.name}` once it has been used, as a metric's reset() does, or keep less in it."


def shares_by_line(allocations: Sequence[Allocation], whole: str) -> list[str]:
    """The three largest allocations, worded as a finding's evidence."""
    total = sum(allocation.per_step for allocation in allocations)
    largest = sorted(allocations, key=lambda allocation: -allocation.per_step)[:3]
    evidence = []
    for line, size in largest:
        evidence.append(f"{size / total:.0%} of {whole} is at {line.location} in {line.function}()")
    return evidence
