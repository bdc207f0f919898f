"""A gradient that keeps growing in place while its parameter is updated again and again."""

from collections.abc import Sequence

from fkat_audit._facts import GradientStreak
from fkat_audit._wording import listed
from fkat_core import Finding

_UPDATES = 3


def judge_gradients(streaks: Sequence[GradientStreak]) -> Finding | None:
    kept = [streak for streak in streaks if streak.updates >= _UPDATES]
    if not kept:
        return None
    names = listed([streak.name for streak in kept])
    updates = min(streak.updates for streak in kept)
    return Finding(
        "gradients_not_cleared",
        "Gradients are not cleared between updates, so each update also applies those of earlier steps.",
        step=min(streak.first_step for streak in kept),
        location=kept[0].line,
        phase="backward",
        advice=f"Call zero_grad() on {kept[0].optimizer or 'the model'} once for each update, before this "
        "backward pass or right after step(). To accumulate gradients, call step() as seldom as zero_grad().",
        evidence=f"{names} still had their gradients when backward began, over {updates} updates in a row.",
        key="gradients",
    )
