"""Stacks are read from outside the process, and from inside where that is refused."""

import contextlib
import signal
import threading
from pathlib import Path

import pytest

from benchmarks import timed_lines
from fkat_core import Frame, Mark
from fkat_core.testing import FakeRun
from fkat_doctor._evidence.autograd_thread import with_autograds_lines
from fkat_doctor._evidence.spy import Recording, Stretch
from fkat_doctor._evidence.spy_process import timelines
from fkat_doctor._evidence.timeline import Sighting, Timeline
from fkat_doctor._evidence.workers import Workers
from harness.jobs import wait_until

SCRIPTS = Path(__file__).parents[1] / "jobs"
UNREADABLE = (SCRIPTS / "unreadable.py").read_text()
ENDLESS = (SCRIPTS / "endless.py").read_text()
ATTACHED = (SCRIPTS / "attached.py").read_text()


@pytest.mark.parametrize("workers", [0, 1])
def test_lines_that_hold_the_gil_get_their_own_time(jobs, workers):
    """The benchmark `lines` measures it closely. A sampler that needs the GIL misplaces over half of this job."""
    job = jobs.run(ATTACHED, timed_lines.JOB, "arrays", workers, 4, FKAT_PLUGINS="doctor")
    assert jobs.summary()["left_out"] == []
    assert timed_lines.misplaced_share(job.stdout, jobs.summary()) < 0.25


def test_a_process_that_may_not_be_read_gets_approximate_lines_and_says_so(jobs):
    jobs.run(UNREADABLE, fresh=True)
    assert jobs.line("# afterwards") in [spot["location"] for spot in jobs.summary()["hotspots"]]
    said = " ".join(jobs.fkat("summary").stdout.split())
    assert "py-spy cannot read this process (permission denied). The lines shown are approximate" in said


def test_no_sampler_is_a_child_of_the_job_or_outlives_it(jobs):
    job = jobs.start(ENDLESS, fresh=True)

    def samplers():
        return [process for process in jobs.survivors() if "spy_process" in str(process.as_dict(["cmdline"]))]

    jobs.wait_for(lambda summary: summary.get("hotspots"))
    assert job.pid not in [parent.pid for parent in wait_until(samplers)[0].parents()]
    job.signal(signal.SIGKILL)
    wait_until(lambda: len(jobs.survivors()) == 1)


def test_a_trace_of_beginnings_and_ends_becomes_stacks_by_thread():
    def event(kind, name, line, thread, micros):
        return {"ph": kind, "name": name, "args": {"filename": "a.py", "line": line}, "tid": thread, "ts": micros}

    events = [event("B", "<module>", 9, 1, 0), event("B", "Data.load", 2, 1, 0), event("B", "run", 5, 2, 0)]
    events += [event("E", "Data.load", 2, 1, 500_000), event("B", "Data.load", 3, 1, 500_000)]
    assert timelines(events, origin=10) == {
        "frames": [("a.py", 9, "<module>"), ("a.py", 2, "load"), ("a.py", 5, "run"), ("a.py", 3, "load")],
        "stacks": [(0, 1), (0, 3), (2,)],
        "threads": {1: [[10, 0], [10.5, 1]], 2: [[10, 2]]},
    }


def test_marks_place_a_moment_in_its_step_until_they_are_overwritten(tmp_path):
    with FakeRun(tmp_path) as run:
        marks = run.driver.keep_marks()
        run.simulate(3, forward=1.0, backward=2.0)
        (mark,) = marks.between(4.5, 4.5)
        assert (mark.stage, mark.phase, mark.step, mark.completed) == ("train", "backward", 2, 1)
        run.simulate(10_000)
        assert marks.between(4.5, 4.5) == []


def test_a_pause_keeps_its_time_where_two_recordings_overlap(tmp_path):
    """A py-spy that is slow to end claims a moment that the next one has seen too."""
    before = (Frame("train.py", 1, "train"),)
    pause = (Frame("train.py", 2, "train"),)
    with FakeRun(tmp_path) as run:
        timeline = Timeline(run)
        mark = Mark(0.0, "train", "other", 1, 0, False, False)
        timeline.add_glance(Sighting(0.0, 0.0, before, mark, None, False), due=0.0)
        timeline.sightings_in([Stretch(0.0, 1.1, before)], rate=100)
        sightings = timeline.sightings_in([Stretch(0.9, 1.0, before), Stretch(1.0, 3.0, pause)], rate=100)
    assert {sighting.stack for sighting in sightings} == {pause}
    assert sum(sighting.seconds for sighting in sightings) == pytest.approx(1.9)


def test_a_worker_whose_stack_was_read_in_part_is_at_work_at_its_line():
    loop = Frame("/env/site-packages/torch/utils/data/_utils/worker.py", 300, "_worker_loop")
    generator = Frame("/job/train.py", 7, "<genexpr>")
    stretches = [Stretch(0, 1, (loop,)), Stretch(1, 2, (generator,))]
    with contextlib.closing(Workers(reader=0)) as workers:
        workers.take([Recording(1, 100, {1: stretches}, cpu=1, queued=0)])
        seen = [(worker.is_busy, worker.line) for time in (0.5, 1.5) for worker in workers.at(time)]
    assert seen == [(False, None), (True, generator)]


def test_the_users_lines_on_autograds_thread_replace_the_wait_for_it():
    """Only a GPU's backward pass has such a thread."""
    forward = (Frame("/job/train.py", 8, "main"),)
    waiting = (Frame("/job/train.py", 9, "main"), Frame("/env/site-packages/torch/_tensor.py", 1, "backward"))
    hook = (Frame("/job/train.py", 3, "hook"),)
    training = [Stretch(0, 2, forward), Stretch(2, 6, waiting)]
    threads = {threading.get_ident(): training, 7: [Stretch(1, 3, ()), Stretch(3, 4, hook), Stretch(4, 6, ())]}
    assert with_autograds_lines(training, threads) == [(0, 2, forward), (2, 3, waiting), (3, 4, hook), (4, 6, waiting)]
