"""A job that times its own lines, against which the doctor's hot lines are measured."""

import json
from collections import Counter
from pathlib import Path

JOB = Path(__file__).resolve().with_name("job.py")
KINDS = ("text", "arrays", "python")


def misplaced_share(printed, summary):
    """Of the time that the hot lines give to input, the share that would have to move to match the job's clock."""
    timed = {int(line): seconds for line, seconds in json.loads(printed).items()}
    sampled = Counter()
    for spot in summary["hotspots"]:
        if spot["phase"] == "input":
            sampled[int(spot["location"].rpartition(":")[2])] += spot["seconds"]
    excesses = (
        seconds / sampled.total() - timed.get(line, 0) / sum(timed.values()) for line, seconds in sampled.items()
    )
    return sum(excess for excess in excesses if excess > 0) if sampled else 1.0
