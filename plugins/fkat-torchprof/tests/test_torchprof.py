import csv
import gzip
import json
import re
import textwrap

import pytest

from fkat_core import SettingsError
from fkat_core.testing import FakeRun

PLAIN = """
import json, os, sys, threading, torch, fkat_core
from harness.tiny import fingerprint, loader, network
from torch.profiler import profile, record_function

net = network()
optimizer = torch.optim.AdamW(net.parameters())

def train(batch):
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(net(batch[0]), batch[1]).backward()
    optimizer.step()

def count(profiler):
    profiler.export_chrome_trace("theirs.json")
    print(sum(event["name"] == "aten::mse_loss" for event in json.load(open("theirs.json"))["traceEvents"]))
"""
# Each large block that is freed is unmapped, so a write to it is a certain segfault.
UNFORGIVING = {"MALLOC_MMAP_THRESHOLD_": 16384, "fresh": True}


def plain(body):
    return PLAIN + textwrap.dedent(body)


def run(jobs, script, **options):
    job = jobs.run(script, FKAT_PLUGINS="torchprof", **options)
    assert jobs.summary()["plugin_errors"] == []
    return job


def events(path, name=""):
    return [event for event in json.loads(gzip.decompress(path.read_bytes()))["traceEvents"] if name in event["name"]]


def table(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_the_default_window_is_quiet_complete_and_leaves_nothing_behind(jobs):
    script = plain("""
        state = lambda: (dict(os.environ), dict(vars(torch.autograd.profiler)), set(torch._lazy_modules))
        with record_function("so that torch has set itself up"):
            before = state()
        with fkat_core.Run() as run:
            for batch in run.steps(loader(6)):
                train(batch)
        assert state() == before and not torch.autograd._profiler_enabled()
        print(fingerprint(net), torch.rand(1).item())
    """)
    job = run(jobs, script)
    assert job.complaints == []
    assert job.stdout == jobs.run(script, FKAT_PLUGINS="none", FKAT_RUN_ID="bare").stdout
    (trace,) = jobs.artifacts("torchprof", ".gz", step=3)
    assert re.fullmatch(r"rank0\.\d+\.pt\.trace\.json\.gz", trace.name)
    assert re.search(rb'"distributedInfo": \{"rank": 0', gzip.decompress(trace.read_bytes()))
    steps, losses = events(trace, "ProfilerStep#"), events(trace, "Optimizer.step")
    assert [step["name"] for step in steps] == ["ProfilerStep#2", "ProfilerStep#3"]
    for step, inner in zip(steps, losses, strict=True):
        assert (step["pid"], step["tid"]) == (inner["pid"], inner["tid"])
        assert step["ts"] < inner["ts"] < step["ts"] + step["dur"]
    assert re.search(r"aten::addmm .* 4\n", jobs.artifacts("torchprof", "operators.txt")[0].read_text())
    assert re.search(r"^aten::linear;aten::addmm \d+$", jobs.artifacts("torchprof", ".folded")[0].read_text(), re.M)


@pytest.mark.parametrize("with_stack", [False, True])
def test_the_table_agrees_with_key_averages(jobs, with_stack):
    script = plain(f"""
        def keep(profiler):
            rows = profiler.key_averages(group_by_input_shape=True)
            json.dump([vars(row) for row in rows], open("torch.json", "w"), default=lambda _: None)
            torch.profiler.tensorboard_trace_handler("theirs", use_gzip=True)(profiler)

        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
        options = dict(with_stack={with_stack}, profile_memory=True, with_flops=True, group_by_input_shape=True)
        with fkat_core.Run(torchprof=dict(options, profile=dict(on_trace_ready=keep))) as run:
            for batch in run.steps(loader(4)):
                with record_function("mine"):
                    train(batch)
                torch.distributed.all_reduce(batch[0].clone().sum(0).split(4)[0])
    """)
    run(jobs, script)
    ours = {(row["name"], row["input_shapes"]): row for row in table(jobs.artifacts("torchprof", ".csv")[0])}
    ours = {key: row for key, row in ours.items() if not row["name"].endswith("outside operators]")}
    theirs = json.loads((jobs.folder / "torch.json").read_text())
    # With stacks, some versions of torch list Python calls among the operators.
    theirs = [row for row in theirs if not re.search(r"\(\d+\): |^<built-in|^nn.Module", row["key"])]
    if with_stack:  # and so find no allocation that is outside all of them
        theirs = [row for row in theirs if row["key"] != "[memory]"]
        del ours["[memory]", ""]
    assert len(theirs) == len(ours) > 50
    for row in theirs:
        mine = ours[row["key"], str(row["input_shapes"]) if row["key"] != "[memory]" else ""]
        metrics = ["count", "cpu_time_total", "cpu_memory_usage", "flops"]
        if not with_stack or row["key"].startswith("aten::"):
            metrics += ["self_cpu_time_total", "self_cpu_memory_usage"]
        for metric in metrics:
            assert float(mine[metric]) == pytest.approx(row[metric], abs=0.01), (row["key"], metric)
    assert events(next((jobs.folder / "theirs").glob("*.gz")), "aten::addmm")


def test_stacks_name_the_users_function_in_forward_and_backward(jobs):
    script = plain("""
        def square(x):
            return x * x

        with fkat_core.Run() as run:
            for batch in run.steps(loader(4)):
                square(net(batch[0])).sum().backward()
        assert sys.getprofile() is None
    """)
    options = {"GROUP_BY_STACK_N": 2, "SORT_BY": "count", "ROW_LIMIT": 3, "COMPRESS": "no", "EXECUTION_TRACE": "on"}
    run(jobs, script, **{f"FKAT_TORCHPROF_{name}": value for name, value in options.items()})
    rows = table(jobs.artifacts("torchprof", ".csv")[0])
    assert [int(row["count"]) for row in rows] == sorted((int(row["count"]) for row in rows), reverse=True)
    from_square = {row["name"] for row in rows if re.fullmatch(r".*: square;.*: <module>", row["stack"])}
    assert {"aten::mul", "MulBackward0"} <= from_square
    assert "aten::addmm" not in from_square
    assert f"3 of {len(rows)} rows, by count" in jobs.artifacts("torchprof", ".txt")[0].read_text()
    folded = jobs.artifacts("torchprof", ".folded")[0].read_text()
    assert re.search(r"train.py\(\d+\):_square;aten::mul \d+$", folded, re.M)
    total = sum(int(line.rpartition(" ")[2]) for line in folded.splitlines())
    assert total == pytest.approx(sum(float(row["self_cpu_time_total"]) for row in rows), abs=len(rows))
    nodes = json.loads(jobs.artifacts("torchprof", "execution_trace.json")[0].read_text())["nodes"]
    assert "aten::addmm" in {node["name"] for node in nodes}
    assert len(jobs.artifacts("torchprof", ".pt.trace.json")) == 1


STEPS = """
with fkat_core.Run() as run:
    for batch in run.steps(loader(4)):
        train(batch)
"""


def test_the_memory_timeline_turns_on_what_it_needs(jobs):
    job = run(jobs, plain(STEPS), FKAT_TORCHPROF_MEMORY_TIMELINE="true")
    assert not [line for line in job.complaints if "CPUAllocator" not in line]  # torch's, on older blocks
    rows = table(jobs.artifacts("torchprof", "memory_timeline.csv")[0])
    assert int(rows[-1]["parameter"]) == 4 * (16 * 32 + 32 + 32 + 1)
    assert "<title>activation</title>" in jobs.artifacts("torchprof", "memory_timeline.html")[0].read_text()
    assert jobs.survivors() == []


def test_a_timeline_that_torch_cannot_sort_shows_the_total_and_says_so(jobs):
    script = plain("del torch.profiler.profiler._KinetoProfile.export_memory_timeline" + STEPS)
    job = jobs.run(script, FKAT_PLUGINS="torchprof", FKAT_TORCHPROF_MEMORY_TIMELINE="true")
    assert re.search("could not sort memory by kind .*export_memory_timeline.* only the total", job.stderr)
    assert max(int(row["total"]) for row in table(jobs.artifacts("torchprof", "memory_timeline.csv")[0])) > 0
    assert jobs.artifacts("torchprof", "memory_timeline.html")


@pytest.mark.parametrize("schedule", ["None", "wait=3, warmup=1", "wait=0, warmup=4"])
def test_it_stands_aside_for_a_profiler_that_is_recording_waiting_or_warming_up(jobs, schedule):
    schedule = schedule if schedule == "None" else f"torch.profiler.schedule({schedule}, active=2, repeat=1)"
    script = plain(f"""
        with fkat_core.Run() as run:
            theirs = profile(schedule={schedule}, on_trace_ready=count)
            theirs.start()
            for batch in run.steps(loader(6)):
                train(batch)
                theirs.step()
            theirs.stop()
            for batch in run.steps(loader(2)):
                train(batch)
    """)
    job = run(jobs, script, FKAT_TORCHPROF_SCHEDULE="steps 2-3 or steps 7-8")
    assert job.stdout == ("6\n" if schedule == "None" else "2\n")
    assert job.stderr.count("ours gives way") == 1
    assert {artifact["step"] for artifact in jobs.summary()["artifacts"]} == {8}


def test_it_stands_aside_for_lightnings_profiler(jobs):
    script = """
        from harness.tiny import *
        from lightning.pytorch.profilers import PyTorchProfiler
        trainer(profiler=PyTorchProfiler("theirs", "report")).fit(Model(), loader(8))
    """
    assert "ours gives way" in run(jobs, script).stderr
    assert "aten::addmm" in next((jobs.folder / "theirs").glob("*.pt.trace.json")).read_text()
    assert jobs.artifacts("torchprof") == []


def test_sessions_that_overlap_in_any_way_do_not_crash_the_job(jobs):
    script = """
        import json, threading, torch, fkat_core
        from torch.profiler import profile, record_function

        def work(name="mine"):
            with record_function(name):
                for _ in range(600):
                    torch.ones(2).sum()

        def count(profiler):
            profiler.stop()
            profiler.export_chrome_trace("theirs.json")
            print(sum(event["name"] == "theirs" for event in json.load(open("theirs.json"))["traceEvents"]))

        def elsewhere():
            theirs = profile()
            theirs.start()
            started.set()
            work("theirs")
            go_on.wait()
            count(theirs)

        started, go_on = threading.Event(), threading.Event()
        with fkat_core.Run() as run:
            for step in run.steps(range(1, 10)):
                work()
                if step == 1:  # an annotation that spans two of our windows
                    assert "torch._inductor" not in __import__("sys").modules
                    spanning = record_function("spanning").__enter__()
                if step == 2:
                    spanning.__exit__(None, None, None)
                if step == 3:  # theirs starts inside our window, and inside an annotation
                    with record_function("outer"):
                        work()
                        theirs = profile()
                        theirs.start()
                    work("theirs")
                if step == 4:
                    count(theirs)
                if step == 5:  # on another thread, and outlives our window
                    thread = threading.Thread(target=elsewhere)
                    thread.start()
                    started.wait()
                if step == 6:
                    go_on.set()
                    thread.join()
                if step == 7:  # as Lightning's does
                    torch.autograd._disable_profiler()
    """
    job = run(jobs, script, FKAT_TORCHPROF_SCHEDULE="every 1 steps", **UNFORGIVING)
    assert job.stdout == "1\n1\n"
    assert "has started, so ours ends its window" in job.stderr
    assert "has cancelled a window" in job.stderr
    assert [a["step"] for a in jobs.summary()["artifacts"] if a["path"].endswith(".gz")] == [1, 2, 3, 8, 9]


def test_an_unbounded_window_is_capped_and_memory_levels_off(jobs):
    script = plain("""
        import psutil
        with fkat_core.Run() as run:
            for step in run.steps(range(5000)):
                torch.ones(8).mul(2).sum()
                if step in (500, 4999):
                    print(psutil.Process().memory_info().rss)
    """)
    job = run(jobs, script, FKAT_TORCHPROF_SCHEDULE="always")
    early, late = map(int, job.stdout.split())
    assert late - early < 5_000_000
    assert "capped at 100 steps" in job.stderr
    (trace,) = jobs.artifacts("torchprof", ".gz")
    assert len(events(trace, "aten::ones")) == 100


@pytest.mark.parametrize("with_stack", [False, True])
def test_workers_forked_inside_a_window_neither_record_nor_export(jobs, with_stack):
    script = plain("""
        def check(_):
            assert sys.getprofile() is None and not torch.autograd._profiler_enabled()

        with fkat_core.Run() as run:
            for _ in run.steps(range(4)):
                for batch in loader(2, num_workers=2, worker_init_fn=check):
                    train(batch)
    """)
    job = run(jobs, script, FKAT_TORCHPROF_WITH_STACK=with_stack, PYTHONWARNINGS="ignore")
    assert "PythonTracer" not in job.stderr
    (trace,) = jobs.artifacts("torchprof", ".gz")
    assert {event["pid"] for event in events(trace, "aten::")} == {job.pid}
    assert jobs.survivors() == []


def test_each_rank_names_itself_and_a_crash_cuts_the_last_report(jobs):
    script = """
        from harness.tiny import *
        class Failing(Model):
            def at(self, step):
                assert step < 3
        trainer().fit(Failing(), loader(8))
    """
    jobs.run_ranks(2, script, expect=1, FKAT_PLUGINS="torchprof", FKAT_TORCHPROF_CONTINUOUS="true")
    for rank in (0, 1):
        (trace,) = jobs.artifacts("torchprof", ".gz", rank=rank)
        assert trace.parent.name == "train-step3-last"
        assert json.loads(gzip.decompress(trace.read_bytes()))["distributedInfo"]["rank"] == rank


def test_a_compiled_model_is_compiled_once(jobs):
    script = plain("""
        graphs = []
        net = torch.compile(net, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    """)
    job = run(jobs, script + STEPS + "print(len(graphs))", FKAT_TORCHPROF_WITH_STACK="true")
    assert job.stdout == "1\n"
    assert events(jobs.artifacts("torchprof", ".gz")[0], "Torch-Compiled Region")


def test_an_activity_that_is_missing_costs_one_warning(jobs):
    job = run(jobs, plain(STEPS), FKAT_TORCHPROF_ACTIVITIES="CPU, hpu")
    assert len(job.complaints) == 1
    assert "activity hpu" in job.stderr
    assert jobs.artifacts("torchprof", ".gz")


def test_a_job_without_torch_hears_nothing(jobs):
    script = """
        import sys, fkat_core
        with fkat_core.Run() as run:
            list(run.steps(range(5)))
        assert "torch" not in sys.modules
    """
    assert run(jobs, script, fresh=True).complaints == []


def test_wrong_arguments_stop_the_run_before_it_starts(jobs, tmp_path):
    with pytest.raises(SettingsError, match="cycle wait"):
        FakeRun(tmp_path, {"torchprof": None}, torchprof={"profile": {"schedule": "x"}}).__enter__()
    job = jobs.run(plain(STEPS), expect=1, FKAT_PLUGINS="torchprof", FKAT_TORCHPROF_PROFILE="with_module=true")
    assert re.search('no argument "with_module".* with_modules', job.stderr)


@pytest.mark.gpu
def test_kernels_are_recorded_in_every_window(jobs):
    script = plain("""
        net.cuda()
        with fkat_core.Run() as run:
            for batch in run.steps(loader(6)):
                train([tensor.cuda() for tensor in batch])
        assert "TEARDOWN_CUPTI" not in os.environ
    """)
    run(jobs, script, fresh=True, FKAT_TORCHPROF_SCHEDULE="every 2 steps")
    assert len(jobs.artifacts("torchprof", "device_stacks.folded")) == 3
    assert all("Self device time" in path.read_text() for path in jobs.artifacts("torchprof", ".txt"))
