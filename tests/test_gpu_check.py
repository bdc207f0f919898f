"""`make gpu-check` on a simulated device, briefly, so that it still works when someone has a real one."""

import json
import os
import signal
import subprocess
import sysconfig
import venv
import zipfile
from pathlib import Path

import psutil
import pytest

from differential.catalogue import cases
from differential.sides import SCRIPT, commands
from gpu_check import environment, items, ranks, verdicts
from gpu_check.diagnoses import JOBS
from gpu_check.results import Results
from harness.jobs import Jobs, wait_until

# Inductor would take longer than all else here.
LAUNCHER = """
import runpy, sys, torch
torch.compiler.set_stance("force_eager")
if sys.argv.pop(1) == "observed":
    from fkat_loop._attach import attach
    attach()
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


def bare_python(folder, *hidden):
    """Has this environment's packages but for fkat's, and those whose names begin as given."""
    venv.create(folder / "bare", symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder / "bare")}))
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if not path.name.startswith(("fkat", "__pycache__", *hidden)):
            (packages / path.name).symlink_to(path)
    return folder / "bare" / "bin" / "python"


def start(jobs, python, *variables):
    result = f"RESULT={jobs.folder}/out/result.json"
    command = ["make", "-sC", environment.ROOT, "gpu-check", f"PYTHON={python}", result, *variables]
    return jobs.start_command(*command, PYTHONPATH=None, MAKEFLAGS=None, CUDA_VISIBLE_DEVICES="")


def result(jobs):
    path = jobs.folder / "out" / "result.json"
    return json.loads(path.read_text()) if path.exists() else {"items": {}}


def test_it_runs_from_the_source_tree_and_leaves_out_what_it_must(jobs):
    python = bare_python(jobs.folder, "mlflow", "viztracer")
    assert subprocess.run([python, "-c", "import fkat_core"], capture_output=True).returncode == 1
    only = "ONLY=tests/audit/test_harmless differential/gpu_eager/loop"
    job = start(jobs, python, "SIMULATE=1", only).wait(None, patience=280)
    found = result(jobs)
    assert (job.returncode, found["passed"]) == (0, True), found
    compared, collected = found["items"].values()
    assert compared["outcome"] == "passed"
    assert compared["profiled_steps"]
    assert (collected["outcome"], "collected" in collected["note"]) == ("skipped", True)
    assert sorted(found["left_out"]) == ["fkat-mlflow", "fkat-viztracer"]
    assert "Left out: fkat-mlflow, for want of mlflow-skinny" in job.stdout
    assert "Not tried: tests/audit/test_harmless: they need a real GPU" in job.stdout
    with zipfile.ZipFile(found["run_folders"]) as packed:
        packed.extractall(jobs.folder / "sent")
    (recording,) = (jobs.folder / "sent").glob("**/fkat-runs/run")
    assert jobs.summary(recording)["steps"] == items.DIFFERENTIAL_STEPS
    assert found["versions"].keys() >= {"python", "torch", "fkat-core", "fkat-device"}


def test_without_a_gpu_it_says_so(jobs):
    job = start(jobs, bare_python(jobs.folder)).wait(2)
    assert "finds no GPU" in job.stderr
    assert result(jobs)["passed"] is False


@pytest.mark.skipif(environment.carried().exists(), reason="they have been fetched")
def test_it_names_the_packages_that_it_lacks(jobs):
    job = start(jobs, bare_python(jobs.folder, "psutil", "nvidia_ml_py", "packaging")).wait(2)
    assert "lacks nvidia-ml-py>=12.535.77, packaging, psutil>=5.9.4. " in job.stderr
    assert "make gpu-check-deps" in job.stderr


def test_past_its_deadline_it_fails(jobs):
    start(jobs, bare_python(jobs.folder), "SIMULATE=1", "DEADLINE=0.01").wait(2)
    assert result(jobs).items() >= {"passed": False, "problem": "the deadline passed"}.items()


def test_cut_off_it_leaves_a_result_and_no_process(jobs):
    job = start(jobs, bare_python(jobs.folder), "SIMULATE=1", "ONLY=doctor")
    wait_until(lambda: "running" in [item["outcome"] for item in result(jobs)["items"].values()])

    def running():
        found = psutil.Process(job.pid).children(recursive=True)
        return any("fkat_core run" in command for command in commands(found)) and found

    processes = wait_until(running)
    job.signal(signal.SIGINT, group=True)
    job.wait(None)
    wait_until(lambda: not any(os.path.exists(f"/proc/{process.pid}/exe") for process in processes))
    found = result(jobs)
    assert (found["passed"], found["problem"]) == (False, "interrupted")
    assert {item["outcome"] for item in found["items"].values()} >= {"cut off", "not run"}


@pytest.fixture
def forked(monkeypatch, zygote):
    """The items' jobs skip their imports, and get few plugins."""

    def run(side, folder, *arguments, **variables):
        folder.mkdir(exist_ok=True)
        jobs = Jobs(folder, zygote)
        try:
            jobs.run(LAUNCHER, side, *arguments, FKAT_PLUGINS="device,doctor,flops,loop", **variables)
        finally:
            jobs.end_all()
        return jobs

    def observed(folder, script, *arguments, **variables):
        return run("observed", folder, items.HERE / script, *arguments, **variables)

    monkeypatch.setattr(items, "run_to_end", lambda *arguments: run("plain", *arguments))
    monkeypatch.setattr(items, "run_observed", observed)


@pytest.mark.usefixtures("forked")
@pytest.mark.parametrize("name", JOBS)
def test_a_job_for_the_doctor_runs(name, tmp_path):
    found = items.diagnose(name, True, tmp_path)
    assert found["outcome"] == "passed", found["note"]


@pytest.mark.usefixtures("forked")
def test_the_cost_is_measured_with_and_without_windows(tmp_path):
    found = items.measure_cost(["flops"], True, tmp_path)
    assert found["outcome"] == "passed", found["note"]
    assert found["profiled_steps"]["before"] == []
    assert found["ratios"]["after"].keys() == verdicts.MOST_COST.keys()


@pytest.mark.parametrize("name", [name for name, case in cases().items() if case.gpu and case.bridge != "transformers"])
def test_a_differential_job_runs(jobs, name):
    assert "trained 6" in jobs.run(LAUNCHER, "plain", SCRIPT, name, 6, DIFFERENTIAL_STATES=jobs.folder).stdout


def test_the_code_for_a_real_gpu_runs_where_cuda_means_the_cpu(jobs):
    jobs.run("""
        import warnings, torch
        from fkat_device.testing import SimulatedDevice
        from gpu_check import calibration, device

        class OnTheCpu(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, function, types, arguments=(), options=None):
                place = lambda value: "cpu" if isinstance(value, str) else value
                return function(*map(place, arguments), **{k: place(v) for k, v in (options or {}).items()})

        torch.cuda.set_sync_debug_mode = print
        # Every kernel seems long, so that the smallest will do.
        calibration.seconds_of, measure = (lambda action, repeats: measure(action, 1) + 0.01), calibration.seconds_of
        with SimulatedDevice(), OnTheCpu():
            real = device.Real(**calibration.sizes())
            real.work(0.02)
            seen = real.watch_synchronizations()
            assert real.item(real.to_device(real.pageable(0.001)).max()) == 1
            for _ in range(2):
                warnings.warn("called a synchronizing CUDA operation")
            torch.cuda.synchronize()
            torch.cuda.Event().synchronize()
        assert len(seen) == 4, seen
    """)


@pytest.mark.parametrize(("gpus", "is_tried"), [(["0"], False), (["4", "5"], True)])
def test_ranks_are_tried_on_several_gpus_and_compiling_comes_last(gpus, is_tried):
    found = items.all_items(False, False, {}, gpus)
    assert (found["ranks/ddp/none"].check.func is items.run_ranks) == is_tried
    names = list(found)
    order = ["differential/gpu_eager/loop", "doctor/never_waits", "ranks/ddp/none", "differential/gpu_compiled/loop"]
    assert sorted(order, key=names.index) == order


def test_ranks_are_judged():
    right = {"cause": "hang", "rank": 1, "location": f"/job/{ranks.line_of('hook')}"}
    assert not any(ranks.of_the_hang("hook", right))
    assert all(
        any(ranks.of_the_hang("hook", crash)) for crash in (None, right | {"rank": 0}, right | {"location": None})
    )
    assert not any(ranks.of_the_findings("slow", [{"kind": "straggler", "rank": 1}]))
    assert any(ranks.of_the_findings("none", [{"kind": "straggler", "rank": 1}]))


def finding(kind, function="item", message="A synchronisation"):
    return {"kind": kind, "function": function, "location": "a.py:1", "message": message, "advice": ""}


@pytest.mark.parametrize(
    ("name", "findings", "is_wrong"),
    [
        ("hidden_input", [], False),
        ("hidden_input", [finding("input_bound")], True),
        ("item_before_host_work", [finding("host_bound")], False),
        ("item_before_host_work", [], True),
        ("item_before_host_work", [finding("host_bound"), finding("slow_step")], True),
        ("item_before_host_work", [finding("host_bound", function="update")], True),
        ("item_before_host_work", [finding("host_bound", message="Python is slow")], True),
    ],
)
def test_findings_are_judged(name, findings, is_wrong):
    assert any(verdicts.of_the_findings(JOBS[name], findings)) == is_wrong


def test_figures_are_judged():
    truth = {"phases": {"forward": 0.01}, "busy_share": 0.5}
    assert not any(verdicts.of_the_device({"phases": {"forward": 0.0105}, "busy_share": 0.55}, truth))
    assert len(list(verdicts.of_the_device({"phases": {"forward": 0.012}, "busy_share": 0.9}, truth))) == 2
    assert any(verdicts.of_the_device(None, {}))
    assert len(list(verdicts.of_the_cost({"after": {"launch-bound": 1.1, "device-bound": 1.1}}))) == 1


@pytest.mark.parametrize(("step", "is_wrong"), [(7, False), (20, True)])
def test_a_synchronisation_is_excused_only_by_a_window(step, is_wrong):
    measured = {"steps": 30, "synchronizations": [{"step": step, "at": "a.py:1"}]}
    assert any(verdicts.of_the_record({"plugin_errors": [], "steps": 30}, measured, [7])) == is_wrong


def test_run_folders_are_kept_though_a_file_goes_while_they_are_packed(tmp_path, monkeypatch):
    run = tmp_path / "item/fkat-runs/run"
    run.mkdir(parents=True)
    for name in "abc":
        (run / name).touch()
    write = zipfile.ZipFile.write

    def write_while_tidying(archive, *arguments):
        (run / "b").unlink(missing_ok=True)
        write(archive, *arguments)

    monkeypatch.setattr(zipfile.ZipFile, "write", write_while_tidying)
    results = Results(tmp_path / "result.json")
    results.set(items={"item": {"outcome": "cut off"}})
    results.keep_run_folders(tmp_path)
    with zipfile.ZipFile(results.content["run_folders"]) as archive:
        assert archive.namelist() == ["item/fkat-runs/run/a", "item/fkat-runs/run/c"]
