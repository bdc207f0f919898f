"""The record of steps and pauses stays small, and loses no time."""

from collections import Counter

import pytest

from fkat_core.testing import FakeRun
from fkat_doctor._evidence.pauses import Pauses
from fkat_doctor._evidence.steps import Spans, StepTime, ordinary_steps
from fkat_doctor._record.costs import Cost, Costs
from fkat_doctor._record.places import Line, Place
from fkat_doctor._record.spans import joined


def sampled(line, seconds, part="forward"):
    return Costs({Place(part, part, line=Line("train.py", line, "main", "work()")): Cost(seconds, seconds, 1)})


def step_of(number, forward):
    return StepTime(number, 1, False, forward, 0, forward, 0, 0, 0, 0, 0)


def test_spans_take_bounded_room_keep_their_weight_and_leave_out_warm_up_and_validation(tmp_path):
    spans = Spans()
    with FakeRun(tmp_path) as run:
        feed = run.step_feed()
        for _ in range(5):
            run.simulate(1000, forward=0.5)
            run.simulate(10, "validation", forward=9.0)
            spans.add_steps(ordinary_steps(feed.table(), warm_after=3))
    for step in range(4, 5001):
        spans.add_sampled(step, sampled(line=step % 997, seconds=0.5))
    assert len(spans.all) <= 256
    assert sum(span.steps for span in spans.all) == 5000 - 3
    assert {span.own_seconds for span in spans.all} == {0.5}
    assert joined(spans.all).sampled.seconds == pytest.approx(0.5 * 4997)


def test_a_span_with_ever_more_lines_forgets_the_cheapest_and_keeps_their_time():
    spans = Spans()
    spans.add_steps([step_of(1, 1.0)])
    spans.add_sampled(1, sampled(line=5000, seconds=7.0))
    for line in range(1000):
        spans.add_sampled(1, sampled(line * 3, seconds=0.001))
    (span,) = spans.all
    assert len(span.sampled) <= 65
    assert span.sampled.seconds == pytest.approx(8)
    assert span.sampled.hottest_line().number == 5000


def test_pauses_take_bounded_room_and_all_are_counted():
    pauses = Pauses(min_pause=0.25)
    for number in range(1, 20_001):
        is_long = number % 20 == 0 or number == 15_010
        pauses.add_steps([step_of(number, 1.0 if is_long else 0.01)])
        pauses.add_sampled(number, sampled(line=9 if number % 20 else 40, seconds=1.0), known_as=number)
        pauses.settle(sampled_step=number, age=number, is_last=number == 20_000)
    counts = Counter()
    for pause in pauses.kept:
        counts[pause.span.sampled.hottest_line().number] += 1 + pause.repeats
    assert len(pauses.kept) <= 48
    assert counts == {40: 1000, 9: 1}
    assert pauses.kept[0].span.first == 20


def test_a_checkpoint_is_compared_with_the_others_without_their_wait_for_a_core():
    """The rule takes that wait off the long one too."""
    saving = Place("checkpoint", "checkpoint", "checkpoint")
    pauses = Pauses(min_pause=0.25)
    pauses.add_sampled(20, Costs({saving: Cost(seconds=0.5, own=0.15, samples=50)}), known_as=20)
    pauses.add_sampled(60, Costs({saving: Cost(seconds=1.5, own=1.4, samples=150)}), known_as=60)
    pauses.settle(sampled_step=100, age=5.0, is_last=True)
    (pause,) = pauses.kept
    assert (pause.span.first, pause.usual) == (60, {"checkpoint": 0.15})
