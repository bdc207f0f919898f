"""Each benchmark job about time gets its one finding, at its line and on its rank, or none.

The rules are tested on the evidence that each job once left, which is in `recordings/time/`. The looks that gather
evidence are tested by the jobs of LIVE. With RECORDINGS=live all jobs run, and RECORDINGS=renew also stores them.
"""

import os
import shutil
import sys
from pathlib import Path

import attrs
import pytest

from benchmarks import planted
from benchmarks.about_time import JOBS, load, store
from fkat_core import diagnose
from fkat_doctor._record import training
from fkat_doctor._record.spans import read_spans, write_spans
from fkat_doctor._rules.verdict import Judged, judge_time
from harness.jobs import free_port

SCRIPTS = Path(__file__).parents[1] / "jobs"
RECORDINGS = Path(__file__).parents[1] / "recordings" / "time"
MODE = os.environ.get("RECORDINGS")
LIVE = [
    ("lightning_input_sleep", "doctor,memray"),
    ("loop_input_spawned_workers", "doctor"),
    ("loop_input_no_loader", "doctor"),
    ("lightning_pause_checkpoint", "doctor"),
    ("lightning_pause_one_rank", "doctor"),
    ("loop_pause_in_worker", "doctor"),
    ("loop_pause_garbage", "doctor"),
    ("lightning_slowdown_sudden", "doctor"),
    ("loop_straggler_input", "doctor,dpsync"),
    ("lightning_nan", "doctor"),
    ("healthy_tiny", "doctor"),
    ("healthy_worker_epochs", "doctor"),
]

LAUNCH = (SCRIPTS / "launch.py").read_text()


def recorded(name):
    """The evidence of each rank."""
    return load(JOBS[name], RECORDINGS)


def judge(ranks, is_over=True):
    findings = []
    for rank, evidence in enumerate(ranks):
        findings += judge_time(evidence, Judged(rank, rank, len(ranks), is_over), min_pause=0.25)
    return [attrs.asdict(finding) for finding in findings]


@pytest.mark.parametrize("name", JOBS)
def test_a_recording_gets_its_finding_and_no_other(name):
    findings = judge(recorded(name))
    assert JOBS[name].faults(findings) == []
    assert all(finding["advice"] and finding["evidence"] for finding in findings)


@pytest.mark.parametrize(("name", "plugins"), LIVE)
def test_a_live_job_gets_its_finding_and_no_other(jobs, name, plugins):
    script = planted.script(name)
    if script.ranks > 1:
        jobs.run_ranks(script.ranks, LAUNCH, script.path, FKAT_PLUGINS=plugins)
    else:
        jobs.run(LAUNCH, script.path, FKAT_PLUGINS=plugins)
    summary = jobs.summary()
    assert summary["plugin_errors"] == []
    assert script.faults(summary["findings"]) == []
    assert diagnose(jobs.run_folder) == summary["findings"]
    if script.details.get("rank", "0") != "0":
        blamed = summary["blamed_hotspots"][script.details["rank"]]
        assert summary["findings"][0]["location"] in [spot["location"] for spot in blamed]


@pytest.mark.parametrize("name", JOBS if MODE else [])
def test_a_job_gets_its_finding_with_every_plugin_on(jobs, name):
    """It runs a copy, so that the lines' paths are those of no machine."""
    job = JOBS[name]
    for path in job.files:
        shutil.copy(path, jobs.folder)
    launcher = [sys.executable]
    if job.ranks > 1:
        launcher += ["-m", "torch.distributed.run", f"--nproc-per-node={job.ranks}", "--master-addr=127.0.0.1"]
        launcher += [f"--master-port={free_port()}"]
    jobs.fkat("run", *launcher, job.files[0].name, *job.arguments, **{"FKAT_PLUGINS": None} | job.variables)
    if MODE == "renew":
        store(job, jobs.run_folder, RECORDINGS)
    assert jobs.summary()["plugin_errors"] == []
    assert job.faults([finding for finding in jobs.summary()["findings"] if finding["cost"]]) == []


def test_a_running_job_hears_of_a_pause_at_once_and_of_a_habit_once_it_is_not_young():
    assert [finding["kind"] for finding in judge(recorded("planted/lightning_pause_sleep"), False)] == ["slow_step"]
    ranks = recorded("planted/lightning_input_sleep")
    assert judge(ranks, is_over=False) == []
    ranks[0][training.KEY]["age"] = 60
    assert judge(ranks, is_over=False) == judge(ranks) != []


@pytest.mark.parametrize("name", [name for name in JOBS if "healthy" in name and name.startswith("planted")])
@pytest.mark.parametrize("is_in_queue", [True, False])
def test_a_machine_that_slows_everything_midway_is_no_finding(name, is_in_queue):
    """Three times with the wait for a core to show for it, and by half with nothing, as under a noisy neighbour."""
    factor = 3 if is_in_queue else 1.5
    ranks = recorded(name)
    for evidence in ranks:
        spans = read_spans(evidence[training.KEY]["spans"])
        for span in spans[len(spans) // 2 :]:
            span.phases = {phase: seconds * factor for phase, seconds in span.phases.items()}
            for place, cost in span.sampled.items():
                span.sampled[place] = (
                    cost._replace(seconds=cost.seconds * factor) if is_in_queue else cost.times(factor)
                )
        evidence[training.KEY]["spans"] = write_spans(spans)
    assert judge(ranks) == []


@pytest.mark.parametrize(("handed_over", "lines_are_slow"), [(0.55, True), (0.95, False)])
def test_a_long_handover_hides_no_slow_line_in_a_worker(handed_over, lines_are_slow):
    """On a busy machine, a batch that is ready may take as long to arrive as it took to make."""
    ranks = recorded("planted/loop_input_spawned_workers")
    (as_recorded,) = judge(ranks)
    spans = read_spans(ranks[0][training.KEY]["spans"])
    for span in spans:
        for place, cost in span.sampled.doing("in worker").items():
            span.sampled[place] = cost.times(1 - handed_over)
            span.sampled.add(place._replace(doing="handover", line=None), cost.times(handed_over))
    ranks[0][training.KEY]["spans"] = write_spans(spans)
    locations = [finding["location"] for finding in judge(ranks)]
    assert locations == ([as_recorded["location"]] if lines_are_slow else [])


def test_input_that_is_slow_on_all_ranks_is_said_once():
    (finding,) = judge(recorded("planted/lightning_input_all_ranks"))
    assert "It is so on 2 of 2 ranks" in finding["evidence"]


def test_collectives_that_ddp_makes_are_put_at_its_line():
    ranks = recorded("waste/no_sync")
    ranks[0][training.KEY]["setup"]["has_no_sync"] = True
    for _, steps in ranks[0][training.KEY]["ranks"].values():
        for step in steps:
            step[-1] = step[1] / 2  # the wait
    (finding,) = judge(ranks)
    assert (finding["kind"], finding["source"]) == (
        "communication_bound",
        "model = nn.parallel.DistributedDataParallel(model)",
    )


def test_no_evidence_is_no_finding():
    assert judge([{}]) == []
