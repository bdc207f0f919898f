"""Whether the two runs ended well and did the same work, without which their figures prove nothing."""

from collections.abc import Iterator
from typing import Any

from fkat_report._compare.pairing import FEWEST_STEPS, Pair
from fkat_report._compare.record import Record
from fkat_report._compare.results import Details, Outcome, Reason, details_of

_NEARLY_ALL = 0.9


def check_progress(pair: Pair) -> Iterator[Reason]:
    a = pair.a.record
    b = pair.b.record
    reasons = [
        _damage("A", a),
        _damage("B", b),
        _ending("B", b, "fail") or _shortfall(pair),
        _ending("The baseline A", a, "inconclusive"),
        _restarts(a, b),
        _missing_ranks("A", a),
        _missing_ranks("B", b),
    ]
    yield from filter(None, reasons)
    yield from _work(pair)


def _damage(side: str, record: Record) -> Reason | None:
    if not record.damaged:
        return None
    details = details_of(file=record.damaged[0])
    return Reason("record", "inconclusive", f"{side}'s record is damaged.", details)


def _shortfall(pair: Pair) -> Reason | None:
    a = pair.a.record
    b = pair.b.record
    if b.last_step - pair.offset < _NEARLY_ALL * a.last_step:
        message = f"B ended after {b.last_step:,} steps, and A made {a.last_step:,}."
        advice = "If that is meant, --ignore progress compares the steps that both made."
        return Reason("progress", "fail", message, details_of(next=advice))
    covers_little = pair.span < _NEARLY_ALL * len(a.numbers)
    if pair.count and covers_little and len(b.numbers) < len(a.numbers) / 2:
        message = f"B has a record of only {pair.span:,} of A's steps."
        return Reason("progress", "inconclusive", message)
    return None


def _restarts(a: Record, b: Record) -> Reason | None:
    crashes = _earlier_crashes(b)
    if len(crashes) <= len(_earlier_crashes(a)):
        return None
    message = f"B was restarted after a crash at step {crashes[0]['step']:,}."
    return Reason("restarts", "fail", message, _about(crashes[0], b))


def _missing_ranks(side: str, record: Record) -> Reason | None:
    missing = record.summary["missing_ranks"]
    if not missing:
        return None
    world_size = record.summary["world_size"]
    message = f"{side}'s folder lacks {len(missing):,} of its {world_size:,} ranks."
    advice = "Copy the other nodes' folders over it."
    return Reason("record", "inconclusive", message, details_of(next=advice))


def _ending(side: str, record: Record, if_crashed: Outcome) -> Reason | None:
    summary = record.summary
    crash = summary["crash"]
    if crash and crash["cause"] != "terminated":
        how = {"hang": "hung", "interrupted": "was interrupted"}.get(crash["cause"], "crashed")
        stage = "step" if crash["stage"] in (None, "train") else f"{crash['stage']} batch"
        message = f"{side} {how} at {stage} {crash['step']:,}."
        return Reason("status", if_crashed, message, _about(crash, record))
    match summary["status"]:
        case "failed":
            details = _about(crash, record) if crash else ()
            message = f"{side} failed after {record.last_step:,} steps."
            return Reason("status", if_crashed, message, details)
        case "running":
            message = f"{side} is still running, at step {record.last_step:,}."
            return Reason("status", "inconclusive", message)
        case "stopped":
            why = (("why", str(summary["stop"]["reason"])),) if summary["stop"] else ()
            message = f"{side} was stopped after {record.last_step:,} steps."
            return Reason("status", "inconclusive", message, why)
    return None


def _about(crash: dict[str, Any], record: Record) -> Details:
    rank = f"rank {crash['rank']}" if record.summary["world_size"] > 1 else None
    where = ", ".join(filter(None, (rank, crash["location"])))
    first_line, _, _ = crash["message"].partition("\n")
    return details_of(why=first_line, where=where)


def _earlier_crashes(record: Record) -> list[dict[str, Any]]:
    """The crashes of the run's earlier attempts, except preemptions, which are not the job's fault."""
    return [crash for crash in record.summary["earlier_crashes"] if crash["cause"] != "terminated"]


def _work(pair: Pair) -> Iterator[Reason]:
    a = pair.a.record
    b = pair.b.record
    if pair.count < FEWEST_STEPS:
        yield Reason("step", "inconclusive", f"Time cannot be compared: {too_few_steps(pair)}")
        return
    if a.stage != b.stage:
        yield Reason("work", "inconclusive", f"A's steps are of the stage {a.stage}, and B's of {b.stage}.")
    if a.run.world_size != b.run.world_size:
        sizes = f"{b.run.world_size:,} against {a.run.world_size:,}"
        yield Reason("work", "inconclusive", f"A step is not the same work, as the ranks are {sizes}.")
    if abs(pair.b.batches - pair.a.batches) > (1 - _NEARLY_ALL) * pair.a.batches:
        sizes = f"{pair.b.batches:.3g} against {pair.a.batches:.3g}"
        yield Reason("work", "inconclusive", f"A step is not the same work, as its batches are {sizes}.")
    if bool(a.device) != bool(b.device):
        side = "A" if a.device else "B"
        yield Reason("work", "note", f"Only {side} has a device's times, so these are the host's.")


def too_few_steps(pair: Pair) -> str:
    garbled = pair.a.record.garbled + pair.b.record.garbled
    if garbled:
        return f"the figures in {garbled[0]} are damaged."
    return (
        f"the runs have {pair.count} steps in common after warm-up and outside profile windows, "
        f"and a comparison needs {FEWEST_STEPS}."
    )
