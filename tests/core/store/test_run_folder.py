"""The run folder opens whatever has happened to it."""

import json
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fkat_core import RunFolder, RunFolderError, hookimpl, summarize, summary_text
from fkat_core.testing import FakeRun

JOBS = Path(__file__).with_name("jobs")
FIXTURES = Path(__file__).parents[2] / "formats"


def without_new_keys(found, expected):
    if isinstance(expected, dict):
        return {key: without_new_keys(found[key], value) for key, value in expected.items()}
    if isinstance(expected, list):
        return [without_new_keys(*pair) for pair in zip(found, expected, strict=True)]
    return found


def test_a_folder_of_format_1_opens_whole():
    summary = summarize(FIXTURES / "1")
    expected = json.loads((FIXTURES / "1.json").read_text())
    assert without_new_keys(json.loads(json.dumps(summary)), expected) == expected
    assert all((FIXTURES / "1" / artifact["path"]).is_file() for artifact in summary["artifacts"])


def test_a_newer_format_gets_a_clear_message(tmp_path):
    (tmp_path / "run.json").write_text('{"format": 2}')
    with pytest.raises(RunFolderError, match=r"has format 2, and this fkat reads up to format 1\. Upgrade"):
        summarize(tmp_path)


@settings(max_examples=40)
@given(
    st.lists(st.lists(st.sampled_from([0, 0.25, 1, 1024]), min_size=3, max_size=3), max_size=30),
    st.text(min_size=1, max_size=20),
)
def test_what_is_written_is_read(times, name):
    with tempfile.TemporaryDirectory() as folder:
        with FakeRun(folder) as run:
            for forward, backward, optimizer in times:
                run.simulate(1, forward=forward, backward=backward, optimizer=optimizer)
                run.log_metrics({name: forward})
        process = RunFolder(run.folder).ranks[0]
        steps = [step for table in process.steps() for step in table]
        assert [[step.phases[phase] for phase in ("forward", "backward", "optimizer")] for step in steps] == times
        assert [value for table in process.steps() for value in table.column("seconds")] == [sum(row) for row in times]
        assert [m.values[name] for m in process.metrics() if name in m.values] == [row[0] for row in times]


@settings(max_examples=150)
@given(st.data())
def test_any_damage_to_any_file_leaves_the_rest_readable(data):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(shutil.copytree(FIXTURES / "1", Path(scratch) / "run"))
        path = data.draw(st.sampled_from(sorted(path for path in folder.glob("ranks/1/*/*"))))
        content = path.read_bytes()
        start, length = data.draw(st.integers(0, len(content))), data.draw(st.integers(0, 300))
        path.write_bytes(content[:start] + data.draw(st.binary(max_size=80)) + content[start + length :])
        summary = summarize(folder)
        assert json.dumps(summary, allow_nan=False)
        assert summary["ranks"][0] == summarize(FIXTURES / "1")["ranks"][0]
        assert max(map(len, summary_text(summary).splitlines())) <= 80


@pytest.mark.parametrize("name", ["train-000001.steps", "events.jsonl", "process.json", "state.json"])
def test_a_truncated_file_is_named(tmp_path, name):
    folder = Path(shutil.copytree(FIXTURES / "1", tmp_path / "run"))
    (path,) = folder.glob(f"ranks/0/*/{name}")
    os.truncate(path, path.stat().st_size - 7)
    summary = summarize(folder)
    assert summary["damaged"] == [path.relative_to(folder).as_posix()]
    assert summary["steps"] == (11 if name.endswith("steps") else 12)


def test_sigkill_at_200_random_moments_loses_no_completed_step(jobs):
    steps = jobs.run(JOBS / "killed_at_random.py", fresh=True, FKAT_PLUGINS="none").stdout.split()
    assert len(steps) == 200
    assert len(set(steps)) > 20


def test_a_requeue_adds_to_the_run_and_overwrites_nothing(jobs):
    env = {"fresh": True, "FKAT_PLUGINS": "memray", "FKAT_MEMRAY_FLAMEGRAPH": "no"}
    script = JOBS / "fails_at_first.py"
    jobs.run(script, "first", expect=1, **env)
    before = {path: path.read_bytes() for path in jobs.run_folder.rglob("*") if path.is_file()}
    jobs.run(script, "second", **env)
    assert {path: path.read_bytes() for path in before} == before
    summary = jobs.summary()
    assert (summary["status"], summary["steps"], summary["crash"]) == ("finished", 8, None)
    assert [crash["step"] for crash in summary["earlier_crashes"]] == [6]
    assert len(jobs.artifacts("memray", ".bin", step=3)) == 2


def test_the_cap_on_disk_use_keeps_the_newest_steps_and_the_crash(tmp_path):
    with pytest.raises(KeyError), FakeRun(tmp_path, {"crash": None}, max_disk="200kB") as run:  # noqa: PT012
        for step in run.steps(range(1, 20_001)):
            if step % 1000 == 0:
                run.log_artifact(f"profile{step}", bytes(30_000))
        raise KeyError("the end")
    summary = run.summary()
    assert sum(path.stat().st_size for path in run.folder.rglob("*") if path.is_file()) < 220_000
    assert (summary["steps"], summary["crash"]["message"]) == (20_000, "KeyError: 'the end'")
    assert "crash" in [artifact["plugin"] for artifact in summary["artifacts"]]
    assert len(summary["warnings"]) == 2


def test_neither_a_huge_artifact_nor_a_flood_of_warnings_silences_what_follows(tmp_path):
    class Profiler:
        exclusive, default_schedule, has_fired = (), "steps 2", False

        @hookimpl
        def on_schedule_fire(self):
            self.has_fired = True

    with FakeRun(tmp_path, {"p": (profiler := Profiler())}, max_disk="5MB") as run:
        assert run.log_artifact("huge", bytes(4_500_000)) is None
        run.simulate(3)
        for number in range(2000):
            run.warn(f"warning {number}")
        assert [run.log_artifact(name, bytes(3_000_000)) is None for name in "ab"] == [False, True]
    first, *_, last = map(str, run.summary()["warnings"])
    assert (profiler.has_fired, "is left out" in first, "has reached" in last) == (True, True, True)


def test_a_step_takes_under_100_bytes(tmp_path):
    with FakeRun(tmp_path) as run:
        run.simulate(1000)
    assert sum(path.stat().st_size for path in run.folder.rglob("*") if path.is_file()) < 100 * 1000


@pytest.mark.parametrize("jump", [3600, -3600])
def test_a_jump_of_the_wall_clock_is_no_time_spent(jobs, jump):
    jobs.run(JOBS / "clock_jumps.py", jump, FKAT_PLUGINS="none", fresh=True)
    summary = jobs.summary()
    (listed,) = json.loads(jobs.fkat("ls", "--json").stdout)
    assert 0.2 < summary["wall_seconds"] < 600
    assert listed["seconds"] == pytest.approx(summary["wall_seconds"], abs=0.1)


@pytest.mark.parametrize(
    ("before", "during"), [([], []), (["artifacts/model.pt", "last.ckpt"], []), ([], ["config.yaml"])]
)
def test_a_run_that_gives_way_removes_its_own_files_and_no_others(jobs, before, during):
    for name in before:
        path = jobs.run_folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    jobs.fkat("run", JOBS / "run_after_an_optimizer.py", *during, FKAT_PLUGINS="loop")
    files = [path for path in jobs.run_folder.rglob("*") if path.is_file()]
    assert {str(path.relative_to(jobs.run_folder)): path.read_text() for path in files} == dict.fromkeys(
        before + during, "mine"
    )
    assert jobs.run_folder.exists() == bool(files)


def test_the_longest_step_is_found_among_more_than_are_sampled(tmp_path, monkeypatch):
    monkeypatch.setattr("fkat_core._summary.wall_time._MAX_SAMPLE", 10)
    with FakeRun(tmp_path) as run:
        run.simulate(21)
        run.simulate(1, forward=9.0)
        run.simulate(20)
    assert run.summary()["step_seconds"]["max"] == pytest.approx(9)
