"""What a schedule says about the next batch, and for how long that holds, so that it is not asked on every step."""

import enum
import math
from collections.abc import Iterator
from typing import NamedTuple

from fkat_core import schedule as terms
from fkat_core._cluster.ranks import Place
from fkat_core.schedule import Schedule


class Verdict(enum.Enum):
    """Whether a schedule selects a batch."""

    OFF = enum.auto()
    START = enum.auto()  # a window of known length begins with this batch
    INSIDE = enum.auto()  # such a window began earlier, and includes this batch
    OPEN = enum.auto()  # a condition holds, for no known length


class Position(NamedTuple):
    """The batch that is about to run."""

    stage: str
    step: int | None  # None where step terms do not apply
    nth_step: int  # counted in this process, whatever step it resumed from
    batch: int
    starts_step: bool
    place: Place
    tags: frozenset[str]
    seconds_since_fire: float
    steps_since_fire: float


class Answer(NamedTuple):
    """The verdict holds for at least this many batches and seconds, unless the stage or a tag changes."""

    verdict: Verdict
    batches: float = math.inf
    seconds: float = math.inf


# The first of these that any part gives is the verdict of the whole.
_OF_ALL = (Verdict.OFF, Verdict.START, Verdict.INSIDE, Verdict.OPEN)
_OF_ANY = _OF_ALL[::-1]


def judge(schedule: Schedule, at: Position) -> Answer:
    match schedule:
        case terms.And(parts=parts) | terms.Or(parts=parts):
            verdicts, batches, seconds = zip(*(judge(part, at) for part in parts), strict=True)
            order = _OF_ALL if isinstance(schedule, terms.And) else _OF_ANY
            return Answer(min(verdicts, key=order.index), min(batches), min(seconds))
        case terms.Not(part=part):
            answer = judge(part, at)
            return answer._replace(verdict=Verdict.OPEN if answer.verdict is Verdict.OFF else Verdict.OFF)
        case terms.Every(steps=int(period), length=length):
            return _periodic(at.step, at.starts_step, first=period, length=length, period=period)
        case terms.Every(batches=int(period), length=length):
            return _periodic(at.batch, True, first=period, length=length, period=period)
        case terms.Every(seconds=float(seconds), length=length):
            return _by_the_clock(at, seconds, length)
        case terms.Steps(first=first, last=last):
            return _periodic(at.step, at.starts_step, first=first, length=last - first + 1)
        case terms.Cycle(wait=wait, warmup=warmup, active=active, repeat=repeat):
            count = None if at.step is None else at.nth_step
            before = wait + warmup
            return _periodic(count, at.starts_step, before + 1, length=active, period=before + active, repeat=repeat)
        case terms.InStage(stage=stage):
            holds = at.stage == stage
        case terms.Tag(name=name):
            holds = name.casefold() in at.tags
        case _:
            holds = may_select(schedule, at.place) and not isinstance(schedule, terms.Never)
    return Answer(Verdict.OPEN if holds else Verdict.OFF)


def may_select(schedule: Schedule, place: Place) -> bool:
    """Whether the schedule can ever select a batch on this rank. Only its rank terms are considered."""
    match schedule:
        case terms.And(parts=parts):
            return all(may_select(part, place) for part in parts)
        case terms.Or(parts=parts):
            return any(may_select(part, place) for part in parts)
        case terms.Not(part=terms.Rank() | terms.LocalRank() as part):
            return not may_select(part, place)
        case terms.Rank(ranks=ranks):
            return place.rank in ranks
        case terms.LocalRank(ranks=ranks):
            return place.local_rank in ranks
    return True


def terms_of(schedule: Schedule) -> Iterator[Schedule]:
    match schedule:
        case terms.And(parts=parts) | terms.Or(parts=parts):
            yield from (term for part in parts for term in terms_of(part))
        case terms.Not(part=part):  # "not stage test" does not ask for steps to be counted in that stage
            yield from (term for term in terms_of(part) if not isinstance(term, terms.InStage))
        case _:
            yield schedule


def _periodic(
    count: int | None, starts: bool, first: int, length: float, period: float = math.inf, repeat: int = 0
) -> Answer:
    """Judge step or batch number `count` against windows of `length` that begin at `first` and after each `period`.

    `starts` is false for the later batches of a step. `repeat` limits the number of windows, unless it is 0.
    """
    if count is None:
        return Answer(Verdict.OFF)
    if count < first:
        return Answer(Verdict.OFF, first - count)
    cycle, offset = divmod(count - first, period)
    if repeat and cycle >= repeat:
        return Answer(Verdict.OFF)
    if offset >= length:
        return Answer(Verdict.OFF, period - offset)
    return Answer(Verdict.START if offset == 0 and starts else Verdict.INSIDE, length - offset)


def _by_the_clock(at: Position, seconds: float, length: int) -> Answer:
    if at.steps_since_fire < length:
        return Answer(Verdict.INSIDE, 1)
    if at.seconds_since_fire < seconds:
        return Answer(Verdict.OFF, seconds=seconds - at.seconds_since_fire)
    return Answer(Verdict.START if at.starts_step else Verdict.OFF, 1)
