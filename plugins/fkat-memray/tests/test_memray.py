import json
import re
import sys
from pathlib import Path

import memray
import pytest

from fkat_memray._summary import sections

JOBS = Path(__file__).parent / "jobs"
LEAK = JOBS / "leaks.py"


def leaked_by_line(capture):
    records = memray.FileReader(capture).get_leaked_allocation_records()
    return {"{1}:{2}".format(*stack[0]).rpartition("/")[2]: r.size for r in records if (stack := r.stack_trace())}


def test_a_window_names_the_line_in_each_of_its_reports(jobs):
    jobs.run(LEAK.read_text(), fresh=True, FKAT_PLUGINS="memray")
    (capture,), (lines,), (page,) = (jobs.artifacts("memray", suffix, step=3) for suffix in (".bin", ".json", ".html"))
    assert capture.read_bytes()[:4] == b"\x04\x22\x4d\x18"  # LZ4
    assert leaked_by_line(capture)[jobs.line("# here")] == pytest.approx(6_000_000, abs=100)
    top = json.loads(lines.read_text())["leaked"][0]
    assert (top["location"], top["function"], top["allocations"]) == (jobs.line("# here"), "leak", 2)
    assert "kept.append" in page.read_text()
    assert not re.search(r"<(script|link)[^>]*(src|href)=\"http", page.read_text())


def test_under_lightning_tensors_keep_their_whole_stack(jobs):
    jobs.run((JOBS / "leaks_tensors.py").read_text(), FKAT_PLUGINS="memray", FKAT_MEMRAY_FLAMEGRAPH="no")
    assert leaked_by_line(jobs.artifacts("memray", ".bin")[0])[jobs.line("# here")] >= 8_000_000


def test_several_windows_with_a_lasting_copy_and_tracker_arguments(jobs):
    options = {"SCHEDULE": "every 4 steps", "OUTPUT_DIR": "my copies", "COMPRESS": "off", "FLAMEGRAPH": "off"}
    options |= {"TRACKER": "trace_python_allocators=true", "AGGREGATE": "on"}
    jobs.run(LEAK.read_text(), fresh=True, FKAT_PLUGINS="memray", **{f"FKAT_MEMRAY_{k}": v for k, v in options.items()})
    copies = sorted(jobs.folder.glob("my copies/*/*.bin"))
    assert [copy.parent.name for copy in copies] == ["train-step4", "train-step8"]
    assert [copy.read_bytes() for copy in copies] == [path.read_bytes() for path in jobs.artifacts("memray", ".bin")]
    metadata = memray.FileReader(copies[0]).metadata
    assert (metadata.trace_python_allocators, metadata.file_format) == (True, memray.FileFormat.AGGREGATED_ALLOCATIONS)


def test_a_capture_that_grows_too_large_is_cut_and_kept_without_a_report(jobs):
    env = {"FKAT_MEMRAY_SCHEDULE": "always", "FKAT_MEMRAY_MAX_SIZE": "100kB", "FKAT_MEMRAY_MAX_REPORT_SIZE": "10kB"}
    job = jobs.run(JOBS / "many_allocations.py", fresh=True, FKAT_PLUGINS="memray", **env)
    assert "a window is capped at 100 kB" in job.stderr
    assert "more than FKAT_MEMRAY_MAX_REPORT_SIZE" in job.stderr
    (capture,) = jobs.artifacts("memray")
    assert memray.FileReader(capture).metadata.total_allocations >= 100_000
    assert jobs.summary()["steps"] == 20


@pytest.mark.parametrize("other", ["memray.Tracker('own.bin')", "cProfile.Profile()"])
def test_it_stands_aside_for_the_jobs_own_profiler(jobs, other):
    script = f"import cProfile, memray, fkat_core\nwith {other}, fkat_core.Run() as run: list(run.steps(range(5)))"
    job = jobs.run(script, fresh=True, FKAT_PLUGINS="memray")
    if sys.version_info < (3, 12) or "memray" in other:  # since then, cProfile leaves the hook free
        assert "so this window is skipped" in job.stderr
    assert jobs.summary()["plugin_errors"] == []


def test_ctrl_c_is_not_swallowed_and_cuts_the_last_report(jobs):
    jobs.run(LEAK.read_text(), "interrupt", fresh=True, FKAT_PLUGINS="memray", FKAT_MEMRAY_CONTINUOUS="1", expect=-2)
    (capture,) = jobs.artifacts("memray", ".bin")
    assert capture.parent.name == "train-step5-last"
    assert leaked_by_line(capture)[jobs.line("# here")] == pytest.approx(12_000_000, abs=100)


def test_it_stands_aside_for_a_gc_callback_beside_which_memray_can_segfault(jobs):
    assert (
        "the gc callback __main__.timer" in jobs.run(JOBS / "gc_callback.py", fresh=True, FKAT_PLUGINS="memray").stderr
    )
    assert jobs.summary()["artifacts"] == []


def test_no_thread_runs_or_ends_while_the_threads_profile_hooks_are_set(jobs):
    """Python goes through a list of them and runs audit hooks meanwhile, so one that ended would be freed memory."""
    assert jobs.run(JOBS / "audits_hooks.py", fresh=True, FKAT_PLUGINS="memray").stdout == "{(0, True)} 0.005\n"


def test_workers_that_start_in_a_window_leave_the_capture_whole(jobs):
    jobs.run(JOBS / "forks_workers.py", FKAT_PLUGINS="memray,doctor,shutdown", FKAT_MEMRAY_SCHEDULE="steps 2-7")
    assert jobs.summary()["plugin_errors"] == []
    records = memray.FileReader(jobs.artifacts("memray", ".bin")[0]).get_allocation_records()
    allocations = [record for record in records if record.allocator == memray.AllocatorType.MALLOC]
    functions = {frame[0] for record in allocations for frame in record.stack_trace()}
    assert "_launch" in functions
    assert not functions & {"_serve", "_shield_worker"}


@pytest.mark.parametrize("schedule", [None, "steps 2-2"])
def test_a_huge_batch_cuts_the_default_window_short_and_no_other(jobs, schedule):
    job = jobs.run(
        JOBS / "huge_batch.py",
        fresh=True,
        FKAT_PLUGINS="memray",
        FKAT_MEMRAY_SCHEDULE=schedule,
        FKAT_MEMRAY_FLAMEGRAPH="no",
    )
    before, after = map(int, job.stdout.split())
    count = memray.FileReader(jobs.artifacts("memray", ".bin")[0]).metadata.total_allocations
    report = json.loads(jobs.artifacts("memray", ".json")[0].read_text())
    is_default = schedule is None
    assert (count < 4_000_000) == is_default
    assert after - before < 20_000_000 or not is_default  # the allowance
    assert ("too many allocations" in job.stderr) == (not report["whole_steps"]) == is_default


@pytest.mark.parametrize(("others", "at_end"), [(29, "0 B"), (30, "at most 500 B")])
def test_a_line_that_is_not_among_those_listed_at_the_end_may_still_hold_memory(tmp_path, others, at_end):
    peak = [{"location": "train.py:99", "bytes": 900, "source": ""}]
    leaked = [{"location": f"train.py:{number}", "bytes": 500} for number in range(others)]
    (tmp_path / "allocations.json").write_text(json.dumps({"peak": peak, "leaked": leaked}))
    artifact = {"plugin": "memray", "path": "allocations.json", "stage": "train", "rank": 0, "step": 3}
    (section,) = sections(tmp_path, {"artifacts": [artifact]})
    assert list(section.rows) == [("train.py:99", "900 B", at_end, "")]
