"""Where a stop's checkpoint goes, and who hears of it."""

from pathlib import Path

import pytest

from fkat_core import Bridge, RunFolder
from fkat_core.testing import FakeRun, RecordingSink
from harness.jobs import free_port

JOBS = Path(__file__).with_name("jobs")
FIT = JOBS / "five_steps.py"
STOP = {"FKAT_PLUGINS": "shutdown", "FKAT_SHUTDOWN_SCHEDULE": "steps 3"}
SHARDS = [".metadata", "__0_0.distcp", "__1_0.distcp", "meta.pt"]


def run_two_nodes(jobs, *arguments, **env):
    shared = {"WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 1, "LOCAL_RANK": 0, "MASTER_PORT": free_port(), **env}
    nodes = [jobs.start(FIT, *arguments, RANK=n, GROUP_RANK=n, NODE_RANK=n, **shared) for n in range(2)]
    return [node.wait() for node in nodes]


def published(jobs):
    return sorted(a.path.name for rank in RunFolder(jobs.run_folder).ranks.values() for a in rank.artifacts)


@pytest.mark.parametrize(("strategy", "files"), [("ddp", ["step3.ckpt"]), ("sharded", SHARDS)])
def test_nodes_that_share_a_disk_publish_each_file_once(jobs, strategy, files):
    run_two_nodes(jobs, strategy, **STOP)
    assert (published(jobs), jobs.summary()["plugin_errors"]) == (files, [])


def test_a_sharded_checkpoint_arrives_at_a_url_and_a_download_of_it_resumes(jobs, s3):
    s3.refuses = lambda request, statuses=iter([503]): next(statuses, None)  # noqa: B008
    run_two_nodes(jobs, "sharded", FKAT_SHUTDOWN_DIR="s3://there/shards", **STOP)
    url = jobs.summary()["tags"]["checkpoint"]
    assert url == "s3://there/shards/run-step3.ckpt"
    assert [Path(name).name for name in s3.find(url)] == SHARDS
    assert not Path("s3:").exists()
    s3.get(url, "download.ckpt", recursive=True)
    resumed = run_two_nodes(jobs, "sharded", RESUME="download.ckpt", FKAT_PLUGINS="none")
    assert [table.column("number").tolist() for table in RunFolder(jobs.run_folder).ranks[0].steps()] == [[4, 5]]
    assert resumed[0].stdout == "5\n"


def test_a_single_file_goes_straight_to_its_url_and_resumes_from_there(jobs, s3):
    s3.refuses = lambda request, statuses=iter([503]): next(statuses, None)  # noqa: B008
    jobs.run(FIT, FKAT_SHUTDOWN_DIR="s3://there/file", **STOP)
    assert not (jobs.run_folder / "artifacts").exists()
    jobs.run(FIT, RESUME=jobs.summary()["tags"]["checkpoint"], FKAT_PLUGINS="none")
    assert [table.column("number").tolist() for table in RunFolder(jobs.run_folder).ranks[0].steps()] == [[4, 5]]


def test_with_a_mistyped_bucket_it_stays_in_the_run_folder(jobs, s3):
    first, _ = run_two_nodes(jobs, FKAT_SHUTDOWN_DIR="s3://mistyped/a", **STOP)
    assert not s3.exists("mistyped")
    assert "cannot write the checkpoint to s3://mistyped/a" in first.stderr
    assert jobs.summary()["tags"]["checkpoint"] == str(jobs.run_folder / "artifacts/shutdown/step3.ckpt")
    assert published(jobs) == ["step3.ckpt"]


def test_with_a_folder_that_cannot_be_made_it_stays_in_the_run_folder(jobs):
    (jobs.folder / "a-file").touch()
    first, _ = run_two_nodes(jobs, FKAT_SHUTDOWN_DIR="a-file/checkpoints", **STOP)
    assert "cannot write the checkpoint to" in first.stderr
    assert jobs.summary()["tags"]["checkpoint"] == str(jobs.run_folder / "artifacts/shutdown/step3.ckpt")
    assert published(jobs) == ["step3.ckpt"]


def test_an_asynchronous_writer_has_finished_before_the_checkpoint_is_published(jobs):
    jobs.run(FIT, "async", **STOP)
    assert published(jobs) == ["step3.ckpt"]


class Saving(Bridge):
    can_checkpoint = True

    def save_checkpoint(self, stem):
        if "://" in stem:
            raise ValueError
        Path(stem).write_text("weights")
        return stem


class Tracker(RecordingSink):
    is_tracker = True


def stop(run, bridge):
    run.driver.attach(bridge)
    run.request_stop("asked")
    run.simulate(5)


@pytest.mark.parametrize("options", [{}, {"to_trackers": True}])
def test_trackers_get_it_only_on_request(tmp_path, options):
    with FakeRun(tmp_path, {"shutdown": None, "tracker": (tracker := Tracker())}, shutdown=options) as run:
        stop(run, Saving())
    assert (len(run.sink.artifacts), len(tracker.artifacts)) == (1, len(options))
    assert Path(tracker.tags["checkpoint"]).read_text() == "weights"


def test_an_unknown_protocol_is_reported_at_the_start(tmp_path, capsys):
    with FakeRun(tmp_path, {"shutdown": None}, shutdown={"dir": "s4://bucket"}) as run:
        assert "cannot use s4://bucket" in capsys.readouterr().err
        stop(run, Saving())
    assert Path(run.tags["checkpoint"]).read_text() == "weights"


def test_a_checkpoint_that_does_not_exist_is_not_announced(tmp_path):
    bridge = Saving()
    bridge.save_checkpoint = lambda stem: stem
    with FakeRun(tmp_path, {"shutdown": None}) as run:
        stop(run, bridge)
    assert "checkpoint" not in run.tags
    assert "left no checkpoint" in str(run.summary()["warnings"])


def test_a_request_to_profile_it_stops_nothing(tmp_path):
    with FakeRun(tmp_path, {"shutdown": None}) as run:
        assert run.request_window("shutdown", 3)
        run.simulate(10)
    assert (run.summary()["status"], run.summary()["steps"]) == ("finished", 10)
    assert "`fkat stop` stops the run" in str(run.summary()["warnings"])
