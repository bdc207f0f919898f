"""What a job is doing is told by the framework and by torch, and each habit gives one finding or none."""

from pathlib import Path

import pytest

import fkat_core
from fkat_core import Frame
from fkat_doctor._account import Row
from fkat_doctor._evidence.stacks import call_site_of
from fkat_doctor._rules.busy_thread import busy_thread
from fkat_doctor._rules.slow_line import slow_line

LOOP = Path(__file__).with_name("jobs") / "small_loop.py"


def findings_of(jobs, habit):
    jobs.run(LOOP.read_text(), habit, FKAT_PLUGINS="doctor", FKAT_DOCTOR_MIN_PAUSE=0.7)
    assert jobs.summary()["plugin_errors"] == []
    return jobs.summary()["findings"]


@pytest.mark.parametrize(
    ("habit", "kind", "marker"),
    [
        ("validate", "input_bound", "# checking a row"),
        ("cache", "input_bound", "# writing the cache"),
        ("report", "slow_line", "# reporting"),
        ("thread", "busy_thread", "# spinning"),
    ],
)
def test_a_habit_is_found_as_what_it_is_and_can_be_judged_again(jobs, habit, kind, marker):
    (found,) = findings_of(jobs, habit)
    assert (found["kind"], found["location"], found["trial"]) == (kind, jobs.line(marker), None)
    assert not {"validation", "checkpoint"} & {part for part, seconds in jobs.summary()["time"].items() if seconds}
    assert jobs.fkat("diagnose", "--json").stdout.count('"kind"') == 1


@pytest.mark.parametrize("habit", ["rollout", "clock", "search"])
def test_a_healthy_habit_is_no_finding(jobs, habit):
    assert findings_of(jobs, habit) == []


def test_time_in_eval_mode_is_not_called_validation_and_gets_no_advice(jobs):
    assert findings_of(jobs, "eval") == []
    summary = jobs.summary()
    assert summary["batches"]["validation"] == 0
    assert summary["time"]["predict"] > 0.3


def test_a_library_that_our_own_plugins_call_is_not_put_under_the_users_line():
    users = Frame("/job/train.py", 2, "<module>")
    guard = Frame("/env/site-packages/fkat_core/_plugins/guard.py", 90, "guard")
    library = Frame("/env/site-packages/psutil/_pslinux.py", 1880, "memory_info")
    assert call_site_of((users, library)).library == library
    assert call_site_of((users, guard, library)).library is None


def test_a_loop_inside_a_library_has_the_librarys_line_under_the_users(jobs):
    library = jobs.folder / "site-packages" / "agents"
    library.mkdir(parents=True)
    loop = "def learn(run):\n    for _ in run.steps(range(30)):\n        time.sleep(0.03)\n"
    (library / "loop.py").write_text(f"import time\n{loop}")
    script = """
        import sys, fkat_core
        sys.path.append("site-packages")
        from agents.loop import learn

        with fkat_core.Run(plugins="doctor") as run:
            learn(run)
    """
    jobs.run(script, fresh=True)
    spot = next(spot for spot in jobs.summary()["hotspots"] if spot["location"] == jobs.line("learn(run)"))
    assert spot["library"][0]["location"] == "agents/loop.py:4"
    assert "agents/loop.py:4" in fkat_core.summary_text(jobs.summary())


def account(line, backward=1.0, **more):
    """Ten seconds of training in a hundred steps, of which the line has six."""
    rows = [line, Row("backward", "backward", 1, False, "train.py:20"), Row("input", "input", 1, False)]
    recorded = {line.part: 6.0, "backward": backward, "input": 4 - backward}
    return {"time": {"rows": rows, "recorded": recorded, "steps": 100}, **more}


LINE = Row("other", "other", 1, False, "train.py:9", "main", "work()", is_plain_work=True, steps=100)
IN_FORWARD = LINE._replace(part="forward", activity="forward")


@pytest.mark.parametrize(
    ("evidence", "is_found"),
    [
        pytest.param(account(LINE, backward=3.5), True, id="between steps"),
        pytest.param(account(IN_FORWARD), True, id="in forward, with no counterpart in backward"),
        pytest.param(account(IN_FORWARD, backward=3.5), False, id="a model without modules"),
        pytest.param(account(LINE._replace(steps=1)), False, id="work after training"),
        pytest.param(account(LINE._replace(is_plain_work=False)), False, id="in a module"),
        pytest.param(account(LINE._replace(location="train.py:20")), False, id="the call of a library's loop"),
        pytest.param(account(LINE, explained=["train.py:9"]), False, id="another finding's line"),
        pytest.param(account(LINE, has_device=True), False, id="on a device"),
        pytest.param({}, False, id="no evidence"),
    ],
)
def test_which_lines_are_slow(evidence, is_found):
    messages = [finding.message for finding in slow_line(evidence, 0)]
    assert messages == ["One line takes 60 ms of the average step (60% of the training time)."] * is_found


@pytest.mark.parametrize(
    ("changes", "taken"),
    [
        ({}, ["the GIL"]),
        ({"gil_contested": 0.5}, []),
        ({"stalled": 0.5}, []),
        ({"stalled": 0, "queued_behind_own": 5}, ["a core"]),
        ({"threads": [{"name": "idler", "seconds": 0.1, "line": {}}]}, []),
    ],
)
def test_a_thread_is_blamed_only_for_what_training_lost_to_it(changes, taken):
    seen = {"seconds": 10, "stalled": 6, "gil_contested": 9, "queued_behind_own": 0, "queued_behind_others": 0}
    seen["threads"] = [{"name": "poller", "seconds": 7, "line": {}}]
    findings = busy_thread({"threads": seen | changes}, 0)
    assert [finding.message.split(" takes ")[1].split(" from ")[0] for finding in findings] == taken
