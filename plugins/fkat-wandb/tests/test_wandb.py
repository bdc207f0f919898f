import json
import signal
import struct
from pathlib import Path

import pytest

from fkat_core import Crash, Metrics, RunFolder, SettingsError, report_crash
from fkat_core.testing import Delivered, FakeRun, check_sink
from harness.jobs import wait_until

BLOCK, HEADER = 32768, 7

pytestmark = pytest.mark.usefixtures("patient_exit")


def records(path):
    """An offline run's journal is a LevelDB log of W&B's `Record` messages."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, message = path.read_bytes(), HEADER, b""
    while at + HEADER <= len(data):
        if BLOCK - at % BLOCK < HEADER:
            at += BLOCK - at % BLOCK
            continue
        _, length, kind = struct.unpack_from("<IHB", data, at)
        message += data[at + HEADER : at + HEADER + length]
        at += HEADER + length
        if kind in (1, 4) and at <= len(data):  # whole, or the last part
            yield Record.FromString(message)
            message = b""


def fields(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


class Offline:
    """What `wandb sync` would send from the working directory."""

    def __init__(self):
        self.ids, self.rows, self.summary, self.axes, self.files, self.exits = set(), [], {}, {}, {}, []
        for path in sorted(Path("wandb").glob("offline-run-*/*.wandb"), key=lambda path: path.stat().st_mtime):
            for record in records(path):
                match record.WhichOneof("record_type"):
                    case "run":
                        self.ids.add((record.run.project, record.run.run_id))
                        self.tags = list(record.run.tags)
                    case "history":
                        self.rows.append(fields(record.history.item))
                    case "summary":
                        self.summary |= fields(record.summary.update)
                    case "metric":
                        self.axes[record.metric.name] = record.metric.step_metric
                    case "files":
                        listed = [file.path for file in record.files.files if file.path.startswith("artifacts/")]
                        self.files |= {name: (path.parent / "files" / name).read_bytes() for name in listed}
                    case "exit":
                        self.exits.append(record.exit.exit_code)

    def series(self, name, step="fkat/step"):
        return [(row[step], row[name]) for row in self.rows if name in row]


def test_conformance(tmp_path):
    def read_back(_):
        found = Offline()
        assert found.ids == {("check", "conformance")}
        assert found.axes["check/loss"] == "fkat/step"
        assert "conformance check" in found.summary["findings/check"]
        return Delivered(
            [Metrics(row, row["fkat/step"], 0, row["_timestamp"]) for row in found.rows],
            {name.removeprefix("artifacts/"): content for name, content in found.files.items()},
            {name.removeprefix("tags/"): value for name, value in found.summary.items()},
        )

    check_sink("wandb", {"project": "check"}, read_back, tmp_path)


def test_a_run_of_our_own_leaves_the_process_as_it_was(jobs):
    script = """
        import math, os, random, sys, fkat_core
        before = random.getstate(), dict(os.environ), sys.exit, sys.stdout.write
        with fkat_core.Run() as run:
            for _ in run.steps(range(10)):
                run.log_metrics({"loss": run.step + 1, "odd*": math.inf})
            run.resume(5)
            for _ in run.steps(range(2)):
                run.log_metrics({"loss": -1})
                run.log_metrics({"sampler": 1})
                run.log_metrics({"sampler": 2})
            run.log_artifact("a/[1].txt", b"one")
        print("wandb" in sys.modules, before == (random.getstate(), dict(os.environ), sys.exit, sys.stdout.write))
    """
    job = jobs.run(script, fresh=True, FKAT_PLUGINS="wandb", FKAT_WANDB_PROJECT="team/demo")
    assert (job.stdout, job.stderr.count("\n")) == ("False True\n", 1)
    found = Offline()
    assert found.series("loss") == [(step, step) for step in range(1, 11)] + [(6, -1), (7, -1)]
    assert found.series("sampler") == [(6, 1), (6, 2), (7, 1), (7, 2)]
    assert (found.ids, found.exits, found.files) == ({("demo", "run")}, [0], {"artifacts/a/[1].txt": b"one"})
    wait_until(lambda: not jobs.survivors())


def test_every_rank_joins_the_trainers_logger(jobs):
    script = """
        import fkat_core
        from harness import tiny
        from lightning.pytorch.loggers import WandbLogger

        class Model(tiny.Model):
            def at(self, step):
                self.log("own_loss", float(step))
                run = fkat_core.current_run()
                run.log_metrics({"ours": step + 100 * run.rank})
                run.set_tags({f"seen{run.rank}": step})
                run.log_artifact(f"rank{run.rank}.txt", b"hello")

        logger = WandbLogger(project="theirs", id="mine")
        tiny.trainer(logger=logger, log_every_n_steps=1, max_steps=3).fit(Model(), tiny.loader())
        fkat_core.current_run().finish()
        logger.log_metrics({"still_open": 1}, 9)
    """
    jobs.run_ranks(2, script, FKAT_PLUGINS="wandb", FKAT_WANDB_PROJECT="unused")
    found = Offline()
    assert (found.ids, found.exits) == ({("theirs", "mine")}, [0])
    assert found.series("ours") == [(1, 1), (2, 2), (3, 3)]
    assert found.series("ours/rank1") == [(1, 101), (2, 102), (3, 103)]
    assert found.series("own_loss", "trainer/global_step") == [(0, 1), (1, 2), (2, 3)]
    assert found.series("still_open", "trainer/global_step") == [(9, 1)]
    assert found.summary["tags/seen1"] == "3"
    assert set(found.files) == {"artifacts/rank0.txt", "artifacts/rank1.txt"}
    assert jobs.summary()["plugin_errors"] == []


def test_a_script_that_numbers_its_rows_loses_none_and_its_tags_are_read(jobs):
    script = """
        import time, wandb, fkat_core

        class Listener:
            @fkat_core.hookimpl
            def on_start(self, run):
                run.watch_tags(0.05)

        def wait_for(condition):
            while not condition():
                time.sleep(0.02)

        with fkat_core.Run(plugins="wandb,listener", local_plugins={"listener": Listener}) as run:
            theirs = wandb.init(project="theirs", tags=["shutdown", "lr = 3", "when:12:30"])
            for step in run.steps(range(1, 4)):
                for _ in range(5):
                    run.log_metrics({"ours": step})
                run.log_artifact(f"{step}.txt", b"")
                wait_for(lambda: __import__("os").path.exists(f"{theirs.dir}/artifacts/{step}.txt"))
                wandb.log({"own_loss": step}, step=step)
            wait_for(lambda: run.tags)
            print(sorted(run.tags.items()))
            run.set_tags({"shutdown": "JOB_FINISHED"})
            wait_for(lambda: "shutdown" not in theirs.tags)
            wandb.finish(exit_code=3)
            run.log_metrics({"late": 1})
    """
    job = jobs.run(script, fresh=True)
    assert job.stdout == "[('lr', '3'), ('shutdown', 'true'), ('when', '12:30')]\n"
    found = Offline()
    assert found.series("own_loss", "_step") == [(1, 1), (2, 2), (3, 3)]
    assert found.series("ours")[-1] == (3, 3)
    assert found.series("late") == [(3, 1)]
    assert (len(found.ids), found.exits) == (1, [3, 3])
    assert jobs.summary()["plugin_errors"] == []


def test_a_node_with_its_own_run_folder_is_relayed(jobs):
    script = """
        import glob, os, time, fkat_core, torch.distributed as dist
        dist.init_process_group("gloo")
        with fkat_core.Run(dir=f"node{dist.get_rank()}") as run:
            for step in run.steps(range(1, 4)):
                run.log_metrics({"loss": step})
            while run.rank == 0 and not any('"1-' in open(p).read() for p in glob.glob("node0/*/.wandb/read.json")):
                time.sleep(0.05)
            dist.barrier()
            run.log_metrics({"last": 1})
    """
    jobs.run_ranks(2, script, FKAT_PLUGINS="wandb", FKAT_WANDB_PROJECT="demo")
    found = Offline()
    assert found.series("loss/rank1") == found.series("loss") == [(1, 1), (2, 2), (3, 3)]
    assert (found.series("last/rank1"), found.exits) == ([(3, 1)], [0])


def test_after_a_kill_the_rest_and_the_crash_arrive(jobs):
    script = """
        import glob, os, time, fkat_core
        with fkat_core.Run() as run:
            for step in run.steps(range(1, 9)):
                run.log_metrics({"loss": step})
                while step == 2 and not glob.glob(f"{run.folder}/.wandb/read.json"):
                    time.sleep(0.05)
                if step == 4:
                    os.kill(os.getpid(), 9)
    """
    jobs.run(script, fresh=True, expect=-signal.SIGKILL, FKAT_PLUGINS="wandb", FKAT_WANDB_PROJECT="demo")
    report_crash(RunFolder(jobs.run_folder).ranks[0].folder, Crash("signal", 0, 4, "killed by SIGKILL"))
    wait_until(lambda: not jobs.survivors())
    found = Offline()
    assert found.series("loss") == [(step, step) for step in range(1, 5)]
    assert found.summary["crash/rank0"] == "signal at step 4: killed by SIGKILL"
    assert (found.ids, set(found.exits)) == ({("demo", "run")}, {1})


def test_a_bad_project_is_refused_at_once(tmp_path):
    with pytest.raises(SettingsError, match="ENTITY/PROJECT"):
        FakeRun(tmp_path, {"wandb": None}, wandb={"project": "a/b/c"}).__enter__()


def test_it_is_idle_without_a_destination(jobs):
    script = "import fkat_core\nwith fkat_core.Run(plugins='wandb') as run: print(run.plugins)"
    assert jobs.run(script, fresh=True).stdout == "[]\n"
