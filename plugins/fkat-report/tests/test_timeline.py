import gzip
import json
import time
from collections import defaultdict
from pathlib import Path

import pytest

from fkat_core import Finding, RunFolder, hookimpl
from fkat_core._cli import main
from fkat_core.testing import FakeRun

FORMAT_1 = Path(__file__).parents[3] / "tests/formats/1"


def timeline(folder, *options):
    """Its events, once it is certain that each track's slices nest, without which Perfetto drops them."""
    assert main(["timeline", str(folder), "-o", "trace.json.gz", *options]) == 0
    events = json.loads(gzip.decompress(Path("trace.json.gz").read_bytes()))["traceEvents"]
    open_until = defaultdict(list)
    for event in sorted((one for one in events if one["ph"] == "X"), key=lambda one: one["ts"]):
        ends = open_until[event["tid"]] = [end for end in open_until[event["tid"]] if end > event["ts"]]
        assert len(ends) == (event["cat"] == "phase"), event
        assert event["ts"] <= event["ts"] + event["dur"] <= min(ends, default=2**63), event
        ends.append(event["ts"] + event["dur"])
    return events


def named(events, name):
    return [event for event in events if event["name"] == name]


def test_all_ranks_are_on_one_clock_with_their_findings_and_crashes():
    events = timeline(FORMAT_1)
    assert [event["args"]["name"].split()[1] for event in named(events, "process_name")] == ["0", "1"]
    ends = [event["ts"] + event["dur"] for event in named(events, "step 6")]
    recorded = [next(process.steps())[5].time for process in RunFolder(FORMAT_1).ranks.values()]
    assert ends[1] - ends[0] == pytest.approx((recorded[1] - recorded[0]) * 1e6, abs=2)
    assert named(events, "slow_step")[0]["ts"] == ends[0]
    assert named(events, "exception")[1]["args"]["message"] == "ValueError: bad batch"
    assert named(events, "validation batch 1")


class Profiler:
    exclusive = ()
    default_schedule = "steps 2-3"

    @hookimpl
    def on_schedule_fire(self):
        return open(__file__)


def test_a_long_run_is_merged_but_for_its_pause_and_a_part_of_it_is_whole(monkeypatch, capsys):
    monkeypatch.setattr("fkat_report._timeline.MAX_SLICES", 10)
    began = time.time()
    with monkeypatch.context() as patch, FakeRun("runs", {"probe": Profiler}) as run:
        patch.setattr(time, "time", lambda: began + 100 + run.clock.now)
        run.simulate(54, input=1, forward=2)
        run.simulate(1, input=60)
        run.log_metrics({"loss": 2.5})
        run.log_metrics({"loss": float("nan")})
        run.add_finding(Finding("leak", "It grows."))
        run.simulate(45, input=1, forward=2)
    events = timeline(run.folder)
    assert "a slice is up to 10 steps" in capsys.readouterr().err
    steps = {event["name"]: event["dur"] / 1e6 for event in events if event["name"].startswith("step")}
    assert list(steps.items())[5:8] == [("steps 50 to 54", 15), ("step 55", 60), ("steps 56 to 59", 12)]
    assert sum(event["dur"] for event in named(events, "input")) == 159e6
    assert [event["dur"] for event in named(events, "probe")] == [6e6]
    assert [event["args"] for event in named(events, "loss") + named(events, "leak")] == [
        {"value": 2.5},
        {"message": "It grows."},
    ]
    events = timeline(run.folder, "--steps", "7-9")
    assert [event["name"] for event in events if event["name"].startswith("step")] == ["step 7", "step 8", "step 9"]
    with pytest.raises(SystemExit):
        main(["timeline", "--steps", "9-7"])


def test_each_trial_keeps_its_finding(tmp_path):
    with FakeRun(tmp_path) as run:
        for _ in range(3):
            run.start_trial()
            run.simulate(5)
            run.add_finding(Finding("odd", "It is odd.", step=run.step, location="train.py:1"))
    assert len(named(timeline(run.folder), "odd")) == 3
