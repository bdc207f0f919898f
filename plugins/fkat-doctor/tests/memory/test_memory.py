"""Each job of `jobs/memory.py`, and each benchmark about memory, gets its one finding or none.

The checks are tested on the evidence that each job once left, which is in `recordings/memory/`. The looks that gather
evidence are tested by the jobs of LIVE. With RECORDINGS=live all jobs run, and RECORDINGS=renew also stores them.
"""

import ast
import ctypes
import json
import os
import shutil
import signal
import sys
import zlib
from pathlib import Path
from typing import NamedTuple

import attrs
import pytest

from benchmarks import field, planted
from fkat_core import RunFolder, diagnose
from fkat_doctor._memory import facts
from fkat_doctor._memory.judging.verdict import judge_memory
from harness.machine import CAN_LIMIT_MEMORY, memory_limit

SCRIPTS = Path(__file__).parents[1] / "jobs"
JOBS = SCRIPTS / "memory.py"
RECORDINGS = Path(__file__).parents[1] / "recordings" / "memory"
MODE = os.environ.get("RECORDINGS")
LIVE = {
    "running_total_of_losses",
    "attribute_that_grows",
    "figures_that_are_never_closed",
    "leak_in_the_first_of_two_trials",
    "native_leak_under_memray",
    "heap_that_fragments",
    "heap_that_fragments_below_an_earlier_high",
    "workers_that_keep_what_they_load",
    "validation_that_gathers_a_gigabyte",
    "validation_with_gradients_on",
    "kept_tensors_of_workers",
    "files_left_open_until_the_job_dies",
    "folds_that_cycles_keep_alive",
    "checkpoints_that_fill_a_disk",
    "buffers_with_bounds_of_three_kinds",
    "array_that_is_filling",
    "buffer_that_fills_for_several_epochs",
    "outputs_that_each_epoch_empties",
}
# Nothing tells these from a fault until the memory has levelled off or has been given back.
MAY_BE_WITHDRAWN = {"buffer_that_fills_for_several_epochs", "model_that_becomes_larger_for_good"}
MOUNTS = {"checkpoints_that_fill_a_disk": "disk", "kept_tensors_that_fill_shared_memory": "/dev/shm"}
PLANTED = [
    "hf_leak_logits",
    "lightning_leak_tensors",
    "loop_leak_copy_on_read",
    "loop_leak_graph",
    "loop_leak_small_objects",
    "healthy_convolutions_of_many_sizes",
    "healthy_varying_shapes",
]
FIELD = [
    "known/accelerate_step_outputs_kept",
    "known/lightning_outputs_never_cleared",
    "known/loop_validation_with_gradients",
    "held_out/hf_hook_never_removed",
    "held_out/hf_logits_gathered",
]


class Job(NamedTuple):
    name: str
    script: Path
    text: str
    kinds: list[str]
    words: str = ""
    """Of the finding's message."""

    @property
    def recording(self):
        return RECORDINGS / f"{self.name}.json"

    @property
    def checksum(self):
        return zlib.crc32(self.text.encode())

    @property
    def culprits(self):
        return [line.strip() for line in self.text.splitlines() if line.endswith(("# culprit", "# planted"))]


def all_jobs():
    text = JOBS.read_text()
    tree = ast.parse(text)
    called = {node.func.id for node in ast.walk(tree) if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)}
    for node in tree.body:
        if isinstance(node, ast.FunctionDef) and node.name not in called:
            kind, _, words = (ast.get_docstring(node) or "").partition(": ")
            source = "\n".join(text.splitlines()[node.lineno - 1 : node.end_lineno])
            yield Job(node.name, JOBS, source, kind.split(), words)
    for script in map(planted.script, PLANTED):
        yield Job(script.path.stem, script.path, script.path.read_text(), (script.kind or "").split())
    for script in (field.script(field.HERE / f"{name}.py") for name in FIELD):
        yield Job(script.path.stem, script.path, script.path.read_text(), script.kinds)


ALL = {job.name: job for job in all_jobs()}


def check(findings, job):
    if not job.kinds:
        assert findings == []
        return
    (finding,) = findings
    assert finding["kind"] in job.kinds
    assert job.words in finding["message"]
    assert ("gradients on" in finding["message"]) == ("gradients on" in job.words)
    assert finding["source"] in (job.culprits or [None])
    assert finding["advice"]
    assert finding["evidence"]


def run_live(jobs, job):
    """It runs a copy, so that the lines' paths are those of no machine."""
    script = Path(shutil.copy(job.script, jobs.folder))
    if job.script != JOBS:
        shutil.copy(planted.HERE / "toy.py", jobs.folder)
        return jobs.fkat("run", script, FKAT_PLUGINS=None)
    if "fragments" in job.name and not hasattr(ctypes.CDLL(None), "mallinfo2"):
        pytest.skip("needs glibc 2.33")
    if job.name in MOUNTS:
        if os.geteuid() != 0 or not shutil.which("unshare"):
            pytest.skip("needs a mount of its own")
        disk = MOUNTS[job.name]
        one_file = f"touch hosts {disk}/hosts && mount --bind {disk}/hosts hosts"  # as a container has
        command = f'mkdir disk && mount -t tmpfs -o size=100m tmpfs {disk} && {one_file} && exec python "$0" "$1"'
        return jobs.start_command("unshare", "-m", "sh", "-c", command, script, job.name, FKAT_PLUGINS="doctor").wait()
    settings = {"FKAT_PLUGINS": "doctor"}
    if "memray" in job.name:
        settings = {"FKAT_PLUGINS": "doctor,memray", "FKAT_MEMRAY_SCHEDULE": "never"}
    if "dies" in job.name:
        return jobs.run(script, job.name, expect=1, FKAT_PLUGINS="doctor,crash")
    return jobs.run(script, job.name, **settings)


def store(job, evidence, folder):
    """Without the disks of the machine that it ran on."""
    evidence = json.loads(json.dumps(evidence).replace(str(folder), "/job"))
    for gauge in list(evidence[facts.ROOM]):
        if gauge.startswith("/") and gauge not in (facts.SHARED_MEMORY, "/job/disk"):
            del evidence[facts.ROOM][gauge], evidence[facts.READINGS + gauge]
    if facts.OPEN_FILES in evidence and "*" in evidence[facts.OPEN_FILES][0]:
        evidence[facts.OPEN_FILES][0] = f"/job/{Path(evidence[facts.OPEN_FILES][0]).name}"
    about_memory = {key: value for key, value in evidence.items() if key.startswith("memory/")}
    recording = {"checksum": job.checksum, "evidence": about_memory}
    job.recording.write_text(json.dumps(recording, separators=(",", ":")) + "\n")


def not_about_time(findings):
    """What is found about time depends on the machine's load."""
    return [finding for finding in findings if finding["cost"] is None]


@pytest.mark.parametrize("name", ALL if MODE else sorted(LIVE))
def test_a_live_job_gets_its_finding(jobs, name):
    job = ALL[name]
    printed = run_live(jobs, job).stderr
    summary = jobs.summary()
    if MODE == "renew":
        store(job, RunFolder(jobs.run_folder).ranks[0].evidence("doctor"), jobs.folder)
    assert summary["plugin_errors"] == []
    findings = not_about_time(diagnose(jobs.run_folder))
    check(findings, job)
    assert findings == not_about_time(summary["findings"])
    if name == "buffer_that_fills_for_several_epochs":
        assert "withdrawn: Host memory grows" in printed
    elif not job.kinds and name not in MAY_BE_WITHDRAWN:
        assert "memory" not in printed.replace(JOBS.name, "")


@pytest.mark.skipif(not CAN_LIMIT_MEMORY, reason="needs a cgroup of its own")
def test_a_run_that_the_kernel_has_killed_for_its_leak_is_judged_afterwards(jobs):
    with memory_limit(400) as limited:
        script = SCRIPTS / "leaks_until_killed.py"
        job = jobs.start_command(*limited, sys.executable, script, FKAT_PLUGINS="doctor").wait(-signal.SIGKILL)
    assert "Host memory grows" in job.stderr
    (finding,) = not_about_time(json.loads(jobs.fkat("diagnose", jobs.run_folder, "--json").stdout))
    assert finding["source"].endswith("# culprit")
    assert "`kept` keeps it" in finding["message"]
    assert "the job's limit" in finding["message"]


def test_a_report_that_comes_after_a_second_window_was_asked_for_still_names_the_line(jobs):
    profiler = f"late={SCRIPTS / 'late_profiler.py'}:LateProfiler"
    jobs.run(SCRIPTS / "leaks_until_stopped.py", FKAT_PLUGINS="doctor,late", FKAT_LOCAL_PLUGINS=profiler)
    (finding,) = not_about_time(jobs.summary()["findings"])
    assert finding["location"] == "library.py:1"


def recorded(name):
    recording = json.loads(ALL[name].recording.read_text())
    assert recording["checksum"] == ALL[name].checksum, "the job has changed, so run its test with RECORDINGS=renew"
    return recording["evidence"]


@pytest.mark.parametrize("name", ALL)
def test_a_recording_gets_its_finding(name):
    check([attrs.asdict(finding) for finding in judge_memory(recorded(name), rank=0)], ALL[name])


@pytest.mark.parametrize(
    ("name", "kinds"),
    [("validation_with_gradients_on", ["memory_spike"]), ("validation_that_makes_saliency_maps", [])],
)
def test_a_smaller_peak_is_reported_only_if_its_graphs_are_never_used(name, kinds):
    evidence = recorded(name)
    evidence[facts.PEAK][1:3] = [500 * facts.MB, 300 * facts.MB]
    assert [finding.kind for finding in judge_memory(evidence, rank=0)] == kinds


def test_graphs_count_as_unused_only_with_gradients_on_and_no_backward_pass(jobs):
    assert jobs.run(SCRIPTS / "evaluations.py").stdout.split() == ["plain"]


def test_a_peak_that_is_noticed_once_training_has_resumed_is_the_evaluations(jobs):
    script = (SCRIPTS / "peak_noticed_late.py").read_text()
    assert jobs.run(script, FKAT_PLUGINS="none").stdout == "validation\n"


def test_without_memray_a_leak_that_no_variable_keeps_says_what_to_install():
    (finding,) = judge_memory(recorded("native_leak"), rank=0)
    assert "fkat-memray" in finding.advice


def test_a_fragmenting_heap_is_named_as_such():
    (finding,) = judge_memory(recorded("heap_that_fragments"), rank=0)
    assert "fragmenting" in finding.evidence[-1]


def test_a_disk_is_full_at_the_step_that_its_size_gives():
    (finding,) = judge_memory(recorded("checkpoints_that_fill_a_disk"), rank=0)
    assert "near step 100," in finding.message or "near step 110," in finding.message


def test_a_list_that_grows_is_not_said_to_grow_for_ever():
    (finding,) = judge_memory(recorded("attribute_that_grows"), rank=0)
    assert "If that goes on" in finding.message
    assert finding.evidence[-1].startswith("No bound on `meter.seen` was seen")


def test_a_bound_is_no_excuse_once_the_buffer_has_taken_more_than_is_left():
    evidence = recorded("deque_that_is_filling")
    evidence[facts.ROOM][facts.HOST] = facts.Room(50 * facts.MB, "the machine's memory")
    (finding,) = judge_memory(evidence, rank=0)
    assert finding.advice.startswith("Lower the bound on `replay`")
