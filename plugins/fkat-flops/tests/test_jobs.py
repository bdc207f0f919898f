"""Whole jobs, as real processes."""

import json
from pathlib import Path

import pytest

JOBS = Path(__file__).parent / "jobs"
LIGHTNING = JOBS / "every_stage.py"
FORWARD = 2 * 4 * (16 * 32 + 32)
BATCH = 3 * FORWARD - 2 * 4 * 16 * 32  # the data needs no gradient


def test_every_stage_of_a_lightning_job(jobs):
    plain, observed = jobs.run(LIGHTNING, 4), jobs.run(LIGHTNING, 4, FKAT_PLUGINS="flops")
    assert plain.stdout == observed.stdout
    summary = jobs.summary()
    metrics = summary["metrics"]
    assert summary["plugin_errors"] == []
    assert metrics["flops/step"] == 3 * BATCH
    assert [metrics[f"flops/{stage}/step"] for stage in ("validation", "test", "predict")] == [FORWARD] * 3
    assert (metrics["throughput/samples"], metrics["throughput/test/samples"]) == (80, 24)
    assert metrics["flops/per_second"] > 0


def test_totals_over_ddp_ranks(jobs):
    plain = jobs.run_ranks(2, LIGHTNING, 6)
    observed = jobs.run_ranks(
        2, LIGHTNING, 6, FKAT_FLOPS_WAIT_FOR_RANKS="1m", FKAT_PLUGINS="flops", FKAT_FLOPS_PEAK_TFLOPS=1
    )
    assert plain[1].stdout.split()[-1] == observed[1].stdout.split()[-1]
    metrics = jobs.summary()["metrics"]
    assert (metrics["flops/step"], metrics["flops/all_ranks/step"]) == (3 * BATCH, 6 * BATCH)
    assert (metrics["throughput/samples"], metrics["throughput/all_ranks/samples"]) == (40, 80)
    assert metrics["flops/predict/all_ranks/step"] == 2 * FORWARD
    assert [name for name in metrics if "estimated" in name and metrics[name]] == []
    assert metrics["flops/all_ranks/mfu"] < metrics["flops/all_ranks/per_second"] / 1.999e12


def test_tensor_parallelism_counts_this_ranks_share(jobs):
    jobs.run_ranks(2, JOBS / "tensor_parallel.py", FKAT_FLOPS_WAIT_FOR_RANKS="1m")
    metrics = jobs.summary()["metrics"]
    assert (metrics["flops/step"], metrics["flops/all_ranks/step"]) == (2 * 2 * 4 * 16 * 16, 2 * 2 * 4 * 16 * 32)
    assert metrics["throughput/all_ranks/samples"] == 12


def test_a_child_forked_in_the_window_is_not_counted(jobs):
    assert jobs.run(JOBS / "forks.py").stdout == "0 default\n"


def test_a_job_without_torch_is_left_alone(jobs):
    assert "flops" not in jobs.run(JOBS / "without_torch.py", fresh=True).stderr
    summary = jobs.summary()
    assert [name for name in summary["metrics"] if name.startswith(("flops", "throughput"))] == []
    assert summary["artifacts"] == summary["plugin_errors"] == []


@pytest.mark.parametrize("grows", [False, True], ids=["after 8 batches", "after one that adds memory"])
def test_a_window_that_closes_early_in_a_loop_without_a_loader(jobs, grows):
    jobs.fkat("run", JOBS / "no_loader.py", grows, FKAT_PLUGINS="loop,flops,memprofiler")
    assert jobs.summary()["metrics"]["flops/step"] == 32 * 2 * 2 * 4 * 16 * 32
    [report] = jobs.artifacts("memprofiler", "memory.json")
    rows = [modules["(root)"] for modules in json.loads(report.read_text())["modules"].values()]
    assert {(row["calls"], row["saved_bytes"]) for row in rows} == {(1, 4 * 16 * 4)}


@pytest.mark.parametrize("is_asked", [False, True])
def test_a_rollout_is_counted_only_on_request(jobs, is_asked):
    schedule = {"FKAT_FLOPS_SCHEDULE": "every 2 steps and (stage train or stage predict)"} if is_asked else {}
    jobs.fkat("run", JOBS / "rollouts.py", FKAT_PLUGINS="loop,flops", **schedule)
    summary = jobs.summary()
    assert summary["batches"]["predict"] > 2
    stages = {artifact["stage"] for artifact in summary["artifacts"]}
    assert stages == ({"train", "predict"} if is_asked else {"train"})


RANKS = JOBS / "ranks.py"


def test_totals_of_a_large_job_are_estimated_from_the_ranks_that_count(jobs):
    jobs.run_ranks(17, RANKS, "in time", FKAT_FLOPS_WAIT_FOR_RANKS="2m")
    metrics = jobs.summary()["metrics"]
    assert len(jobs.artifacts("flops")) == 3
    assert (metrics["flops/all_ranks/step"], metrics["flops/all_ranks/estimated_ranks"]) == (17 * 128, 14)
    assert metrics["flops/all_ranks/mfu"] == pytest.approx(metrics["flops/all_ranks/per_second"] / 17e12)


def test_rank_0_does_not_wait_for_a_rank_that_is_behind(jobs):
    jobs.run_ranks(2, RANKS, "late")
    metrics = jobs.summary()["metrics"]
    assert (metrics["flops/all_ranks/step"], metrics["flops/all_ranks/estimated_ranks"]) == (2 * 128, 1)
