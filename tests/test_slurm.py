"""The batch scripts of docs/clusters.md, as written, under a real SLURM."""

import re
from pathlib import Path

import pytest

from harness.jobs import wait_until
from harness.slurm import CAN_RUN_SLURM, Slurm

pytestmark = pytest.mark.skipif(not CAN_RUN_SLURM, reason="needs root, and Debian's slurmctld, slurmd, munge and jq")
PAGE = (Path(__file__).parents[1] / "docs/clusters.md").read_text()
WITH_SRUN, WITH_TORCHRUN = re.findall(r"```sh\n(#!/bin/bash\n.*?)```", PAGE, re.DOTALL)


@pytest.fixture
def slurm(jobs):
    yield (cluster := Slurm(jobs))
    cluster.close()


def finished(jobs, slurm, job):
    """The summary, and the job's output."""
    wait_until(lambda: slurm.state(job) in ("COMPLETED", "FAILED"))
    output = (jobs.folder / f"slurm-{job}.out").read_text()
    assert slurm.state(job) == "COMPLETED", output
    return jobs.summary(jobs.folder / f"fkat-runs/job-{job}"), output


def test_a_warning_signal_leaves_a_checkpoint_and_the_script_requeues_on_the_action(jobs, slurm):
    jobs.write(
        """
        import glob, time
        from harness.tiny import *
        saved = max(glob.glob("checkpoints/*.ckpt"), default=None)
        Model.at = lambda self, step: time.sleep(0 if saved else 0.05)
        steps = torch.load(saved)["global_step"] + 20 if saved else 10_000
        trainer(num_nodes=2, strategy="ddp", max_steps=steps).fit(Model(), loader(), ckpt_path=saved)
        """
    )
    job = slurm.submit(jobs.write(WITH_SRUN, "job.sh"), FKAT_PLUGINS="crash,shutdown")
    jobs.wait_for(lambda summary: summary["steps"] > 5, jobs.folder / f"fkat-runs/job-{job}")
    slurm.ask("scancel", "--signal=TERM", job)  # as `--signal` does, which SLURM checks only every half minute
    slurm.start_again(job)
    summary, output = finished(jobs, slurm, job)

    first, second = summary["attempts"]
    assert (first["status"], first["cause"], second["status"]) == ("stopped", "terminated", "finished")
    assert (second["first_step"], summary["steps"]) == (first["last_step"] + 1, first["last_step"] + 20)
    assert (summary["world_size"], summary["goodput"]["repeated_steps"]) == (2, 0)
    assert re.findall(r"^Run job-\d+ (\w+)", output, re.MULTILINE) == ["stopped", "finished"]
    assert "The job was terminated" in output
    assert not re.search(r"[Rr]ank \d was", output)


def test_an_unchanged_loop_under_torchrun_is_requeued_and_its_repeated_steps_are_counted(jobs, slurm):
    jobs.write(
        """
        import os, time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
        optimizer, done = torch.optim.Adam(model.parameters()), 0
        if os.path.exists("saved.pt"):
            done, state = torch.load("saved.pt")
            optimizer.load_state_dict(state)
        for step in range(done + 1, 41):
            if step == 17 and not done:
                time.sleep(1000)
            model(torch.ones(4)).sum().backward()
            optimizer.step()
            if step == 10 and dist.get_rank() == 0:
                torch.save((step, optimizer.state_dict()), "saved.pt")
        dist.destroy_process_group()
        """
    )
    job = slurm.submit(jobs.write(WITH_TORCHRUN, "job.sh"), FKAT_PLUGINS="crash,shutdown")
    jobs.wait_for(lambda summary: summary["steps"] == 16, jobs.folder / f"fkat-runs/job-{job}")
    slurm.ask("scontrol", "requeue", job)
    slurm.start_again(job)
    summary, output = finished(jobs, slurm, job)

    assert [(one["first_step"], one["last_step"]) for one in summary["attempts"]] == [(1, 16), (11, 40)]
    assert (summary["steps"], summary["goodput"]["repeated_steps"], summary["tags"].get("error")) == (40, 6, None)
    first, second = summary["attempts"]
    assert summary["goodput"]["downtime_seconds"] == second["started"] - first["ended"] > 0
    assert summary["earlier_crashes"][0]["action"] == "retry"
    assert output.count(f"Run job-{job} finished: 40 steps on 2 ranks in 2 attempts") == 1
    assert "ended on rank" not in output
