"""Runs on a fake clock, so that every figure is exact however busy the machine is."""

import contextlib
import json
import math
import random
import re
import shutil
import statistics
import struct
from pathlib import Path

import pytest

from fkat_core import Crash, Finding
from fkat_core._cli import main
from fkat_core.testing import FakeRun
from fkat_report._compare import noise, record

JOBS = Path(__file__).with_name("jobs")
PASS, FAIL, INCONCLUSIVE = 0, 1, 3
PHASES = {"input": 0.01, "forward": 0.05, "backward": 0.1}


@pytest.fixture(autouse=True)
def memory(monkeypatch):
    """pytest's own would count as a change."""
    held = {"bytes": 10**9}
    monkeypatch.setattr("fkat_core._system.processes.resident_bytes", lambda: held["bytes"])
    return held


@pytest.fixture
def summaries(monkeypatch):
    """By run, the parts of its summary that other plugins would add."""
    parts, summarize = {}, record.summarize
    monkeypatch.setattr(record, "summarize", lambda run: summarize(run) | parts.get(run.path.name, {}))
    return parts


@pytest.fixture
def compare(capsys):
    def compare(*arguments, expect, threshold="10%"):
        """The JSON, with the text, unwrapped, under `text`."""
        arguments = ["compare", *arguments, *(["--threshold", threshold] if threshold else [])]
        capsys.readouterr()
        status, text = main(arguments), capsys.readouterr().out
        assert status == expect, text
        assert max(map(len, text.splitlines())) <= 80
        assert not threshold or text.startswith({PASS: "PASS", FAIL: "FAIL", INCONCLUSIVE: "INCONCLUSIVE"}[status])
        assert main([*arguments, "--json"]) == status
        return json.loads(capsys.readouterr().out, parse_constant=pytest.fail) | {"text": " ".join(text.split())}

    return compare


def train(run, steps, each=None, pace=None, jitter=0.1, **phases):
    """`each(run, step)` is called in every step, and `pace(step)` multiplies its time."""
    chance = random.Random(run.id)
    for step in run.steps(steps):
        factor = pace(step) if pace else 1
        for phase, seconds in (PHASES | phases).items():
            with run.phase(phase):
                run.clock.advance(factor * seconds * chance.uniform(1 - jitter, 1 + jitter))
        if each:
            each(run, step)


def job(name, steps=100, **options):
    with contextlib.suppress(MemoryError), FakeRun("fkat-runs", run_id=name) as run:
        train(run, range(1, steps + 1), **options)
    return run


def spend(phase, seconds, at):
    def each(run, step):
        with run.phase(phase):
            run.clock.advance(seconds * (step in at))

    return each


def crash_at(last):
    def each(run, step):
        if step == last:
            raise MemoryError("no room")

    return each


def logging(curve, name="loss", keep=1.0):
    def each(run, step):
        chance = random.Random(f"{run.id} {step}")
        if chance.random() < keep and (value := curve(step, chance)) is not None:
            run.log_metrics({name: value}, step)

    return each


def finding(kind, at=50, **fields):
    return lambda run, step: step == at and run.add_finding(Finding(kind, "It is so.", step=step, **fields))


def hardware(load, own):
    values = {"hardware/cpu_percent": load, "hardware/cpu_limit": 2, "hardware/process_cpu_percent": own}
    return lambda run, step: step == 50 and run.log_metrics(values)


def as_ranks(name, *runs):
    for rank, run in enumerate(runs):
        folder = shutil.copytree(run.process_folder, run.folder.with_name(name) / "ranks" / str(rank) / "process")
        about = json.loads((folder / "process.json").read_text())
        (folder / "process.json").write_text(json.dumps(about | {"rank": rank, "world_size": len(runs)}))
    shutil.copy(runs[0].folder / "run.json", runs[0].folder.with_name(name))
    return runs[0].folder.with_name(name)


def test_the_phase_is_named_and_the_threshold_decides(compare):
    job("a"), job("same"), job("slower", input=0.05)
    assert "Step time is the same, within noise." in compare("a", "same", expect=PASS)["text"]
    result = compare("a", "slower", expect=FAIL)
    assert re.match(r"FAIL: B's steps take 2\d% more time, mostly in input", result["text"])
    assert (result["verdict"], result["regressions"]) == ("fail", ["step"])
    assert [name for name in PHASES if result["changes"][name]["significant"]] == ["input"]
    compare("a", "slower", threshold="40", expect=PASS)
    compare("slower", "a", expect=PASS)
    assert compare("a", "slower", threshold=None, expect=0)["verdict"] is None


@pytest.mark.parametrize("step", [1, 81])
def test_a_crash_fails_however_early(compare, step):
    job("a"), job("b", each=crash_at(step))
    result = compare("a", "b", expect=FAIL)
    assert result["text"].startswith(f"FAIL: B crashed at step {step}. why MemoryError: no room")
    assert result["regressions"] == ["status"]
    assert compare("a", "b", threshold=None, expect=FAIL)["text"].startswith("FAIL: B crashed")
    assert compare("a", "b", "--ignore=status", threshold=None, expect=0)["verdict"] is None
    assert "The baseline A crashed" in compare("b", "a", expect=INCONCLUSIVE)["text"]


def test_a_live_run_is_inconclusive_and_a_hung_one_fails(compare):
    job("a")
    with FakeRun("fkat-runs", run_id="b") as run:
        train(run, range(100))
        assert "B is still running, at step 100" in compare("a", "b", expect=INCONCLUSIVE)["text"]
        run.driver.fail(Crash("hang", 0, 101, "no step for 10 min"))
        assert "B hung at step 101" in compare("a", "b", expect=FAIL)["text"]


def test_a_run_that_ends_early_does_not_pass(compare):
    job("a"), job("short", steps=50)
    assert "B ended after 50 steps, and A made 100" in compare("a", "short", expect=FAIL)["text"]
    compare("a", "short", "--ignore", "progress", expect=PASS)
    compare("short", "a", expect=PASS)


def test_a_stopped_run_is_inconclusive(compare, summaries):
    job("a"), job("b", steps=50)
    summaries["b"] = {"status": "stopped", "stop": {"reason": "out of time"}}
    assert "B was stopped after 50 steps. why out of time" in compare("a", "b", expect=INCONCLUSIVE)["text"]


def test_too_few_steps_are_inconclusive(compare, capsys):
    job("a", steps=3), job("b", steps=3)
    assert "a comparison needs 5" in compare("a", "b", expect=INCONCLUSIVE)["text"]
    assert main(["compare", "a", "b"]) == 2
    assert "a comparison needs 5" in capsys.readouterr().err


def test_steps_that_were_done_again_count_once_and_a_restart_after_a_crash_fails(compare, summaries):
    job("a")
    with FakeRun("fkat-runs", run_id="b") as run:
        train(run, range(30))
        train(run, range(40), forward=0.15, each=spend("checkpoint", 9, at=[20]))
        run.resume(30)
        train(run, range(70))
    assert compare("a", "b", expect=PASS)["compared_steps"] == 99
    for cause, expect in (("terminated", PASS), ("oom", FAIL)):
        summaries["b"] = {"earlier_crashes": [{"cause": cause, "step": 71, "rank": 0, "location": None, "message": ""}]}
        compare("a", "b", expect=expect)


def test_a_checkpoint_in_the_first_step_that_was_done_again_counts_once(compare):
    job("a", each=spend("checkpoint", 9, at=[31]))
    with FakeRun("fkat-runs", run_id="b") as run:
        train(run, range(30))
        train(run, range(5), each=spend("checkpoint", 9, at=[0]))
        run.resume(30)
        train(run, range(70), each=spend("checkpoint", 9, at=[0]))
    compare("a", "b", expect=PASS, threshold="20%")  # a second one would be 36%


def test_an_incomplete_record_and_other_work_in_a_step_are_inconclusive(compare):
    run = job("one")
    as_ranks("a", run, run)
    shutil.rmtree(as_ranks("b", run, run) / "ranks" / "1")
    assert "lacks 1 of its 2 ranks" in compare("a", "b", expect=INCONCLUSIVE)["text"]
    assert "ranks are 1 against 2" in compare("a", "one", expect=INCONCLUSIVE)["text"]
    with next(job("torn").process_folder.glob("train-*")).open("ab") as file:
        file.write(bytes(200))
    assert "B's record is damaged" in compare("one", "torn", expect=INCONCLUSIVE)["text"]


def overwrite(path, offset, data):
    whole = path.read_bytes()
    path.write_bytes(whole[:offset] + data + whole[offset + len(data) :])


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("train-*", lambda path: overwrite(path, 56 * 40 + 52, struct.pack("<f", 6e27))),
        ("train-*", lambda path: overwrite(path, 56 * 40 + 24, struct.pack("<f", 50))),
        ("train-*", lambda path: overwrite(path, 56 * 40 + 24, struct.pack("<f", math.nan))),
        ("train-*", lambda path: overwrite(path, 56 * 99, struct.pack("<I", 7))),
        ("train-*", lambda path: path.write_bytes(path.read_bytes()[: 56 * 30])),
        ("train-*", lambda path: path.unlink()),
        ("events.jsonl", lambda path: path.write_bytes(path.read_bytes()[:-20])),
        ("events.jsonl", lambda path: path.unlink()),
    ],
    ids=["memory", "time", "NaN", "number", "cut short", "no steps", "torn end", "no journal"],
)
def test_a_damaged_run_is_never_a_regression(compare, file, damage):
    job("sound")
    folder = job("damaged").process_folder
    damage(next(folder.glob(file)))
    about = folder / "process.json"
    about.write_text(json.dumps(json.loads(about.read_text()) | {"pid": 0}))  # as its process has ended
    for runs in (["sound", "damaged"], ["damaged", "sound"]):
        result = compare(*runs, expect=INCONCLUSIVE)
        assert re.match("INCONCLUSIVE: [AB]'s record is damaged", result["text"])
        assert "TB" not in result["text"]
        assert main(["compare", *runs]) != FAIL


def test_a_recorded_crash_fails_in_spite_of_damage(compare):
    job("a")
    overwrite(next(job("b", each=crash_at(81)).process_folder.glob("train-*")), 56, bytes(100))
    assert compare("a", "b", expect=FAIL)["regressions"] == ["status"]


def test_a_phase_that_clearly_grew_is_named_with_its_line_though_the_step_is_within_the_noise(compare, summaries):
    def spots(seconds):
        spot = {"location": "train.py:5", "function": "load", "source": "decode(x)", "phase": "input"}
        return {"hotspots": [spot | {"seconds": seconds}]}

    def uneven(run, step):
        spend("backward", 0.2, range(30, 60))(run, step)

    job("a", input=0.0005), job("b", input=0.0085, each=uneven), job("same", input=0.0005, each=uneven)
    summaries |= {"a": spots(0.05), "b": spots(0.85), "same": spots(0.05)}
    result = compare("a", "b", threshold=None, expect=0)
    assert not result["changes"]["step"]["significant"]
    assert re.match(r"B's input takes 8\.\d+ ms a step against \d+ µs\. B's steps take", result["text"])
    assert "where train.py:5 in load(), 8 ms more a step line decode(x)" in result["text"]
    assert compare("a", "b", threshold="20%", expect=INCONCLUSIVE)["text"].startswith("INCONCLUSIVE: B's input takes")
    assert "input takes" not in compare("a", "same", threshold=None, expect=0)["text"]
    summaries["same"] = spots(3.05)
    assert "where train.py:5 in load(), 30 ms more" in compare("a", "same", threshold=None, expect=0)["text"]


def test_noise_that_hides_the_answer_is_inconclusive_and_never_the_same(compare):
    job("a"), job("b", pace=lambda step: 2.8 if 30 < step <= 65 else 1)
    result = compare("a", "b", expect=INCONCLUSIVE)
    assert re.match(r"INCONCLUSIVE: B's steps take 6\d% more time, give or take", result["text"])
    assert (result["regressions"], result["inconclusive"]) == ([], ["step"])
    assert "the same" not in compare("a", "b", threshold=None, expect=0)["text"]


def test_a_run_that_is_far_faster_throughout_is_not_within_the_noise_however_uneven(compare):
    job("a", pace=lambda step: 60 if step > 80 else 3), job("b")
    result = compare("a", "b", expect=PASS)
    assert result["changes"]["step"]["significant"]
    assert "unevenly" not in result["text"]


def test_a_line_that_a_crashed_baseline_never_reached_has_not_grown(compare, summaries):
    job("a", each=crash_at(81)), job("b")
    spot = {"location": "train.py:5", "function": "plot", "source": "draw(x)", "phase": "other", "seconds": 9.0}
    summaries |= {"a": {"hotspots": []}, "b": {"hotspots": [spot]}}
    assert "train.py:5" not in compare("a", "b", threshold=None, expect=0)["text"]


def test_a_slowdown_that_lasts_to_the_end_fails(compare):
    job("a"), job("b", pace=lambda step: 2.3 if step > 50 else 1)
    assert re.search(r"from about step (4[6-9]|5[01]) to the end", compare("a", "b", expect=FAIL)["text"])


def test_steps_that_are_long_in_both_runs_are_no_noise(compare):
    for name, factor in (("a", 1), ("same", 1), ("slower", 1.2)):
        job(name, pace=lambda step, factor=factor: factor * (1 + step // 25 % 2))
    compare("a", "same", expect=PASS)
    compare("a", "slower", expect=FAIL)


def test_a_phase_that_grows_alone_shows_through_a_busy_machine(compare):
    job("a"), job("b", pace=lambda step: 2 if 30 < step <= 60 else 1, input=0.06)
    result = compare("a", "b", expect=FAIL)
    assert "mostly in input" in result["text"]
    assert not result["changes"]["step"]["significant"]


@pytest.mark.parametrize(
    ("at", "expect", "said"),
    [
        ([30, 60, 90], FAIL, "at steps 30, 60, 90 and so on, mostly in optimizer"),
        ([4, 13, 29, 33, 47, 58, 76, 82, 99], FAIL, "the longest of 9"),
        ([30], INCONCLUSIVE, "at step 30"),
        ([30, 31, 32], INCONCLUSIVE, "the longest of 3"),
    ],
)
def test_pauses_fail_if_they_recur(compare, at, expect, said):
    job("a"), job("b", each=spend("optimizer", 5, at))
    result = compare("a", "b", expect=expect)
    assert said in result["text"]
    assert "pauses" in result["regressions" if expect == FAIL else "inconclusive"]


def test_a_small_pause_passes_and_one_in_the_baseline_hides_nothing(compare):
    job("a"), job("b", each=spend("optimizer", 0.7, [30]))
    compare("a", "b", expect=PASS)
    job("paused", each=spend("optimizer", 30, [30])), job("saving", each=spend("checkpoint", 2, range(20, 100, 20)))
    assert compare("paused", "saving", expect=FAIL)["regressions"] == ["checkpoint"]


def epochs(name, count=4, batch=0.05, between=0.0, test=0):
    with FakeRun("fkat-runs", run_id=name) as run:
        for _ in range(count):
            train(run, range(100 // count))
            run.clock.advance(between)
            run.simulate(10, "validation", forward=batch)
        run.simulate(test, "test")


def test_validation_and_the_time_between_epochs_count(compare):
    epochs("a"), epochs("same"), epochs("slower", batch=0.15), epochs("often", count=20), epochs("gap", between=2)
    compare("a", "same", expect=PASS)
    result = compare("a", "slower", expect=FAIL)
    assert "Validation takes 6 s against 2 s, which is 22% more wall time" in result["text"]
    assert result["regressions"] == ["validation"]
    assert "count 20 in B, and 4 in A" in compare("a", "often", expect=FAIL)["text"]
    assert compare("a", "gap", expect=FAIL)["regressions"] == ["between epochs"]
    compare("a", "slower", "--ignore", "validation", expect=PASS)


def test_what_the_shorter_run_does_at_its_end_is_not_held_against_it(compare):
    job("long", steps=200), epochs("short", count=1, test=10)
    compare("long", "short", "--ignore=progress", expect=PASS)


def test_few_and_uneven_checkpoints_fail_if_all_are_far_slower(compare):
    job("a", each=spend("checkpoint", 0.02, [30, 60, 90]))
    job("b", each=lambda run, step: spend("checkpoint", {30: 1, 60: 6, 90: 2}.get(step, 0), [step])(run, step))
    assert compare("a", "b", expect=FAIL)["regressions"] == ["checkpoint"]


def test_small_losses_add_up_and_time_that_only_moves_does_not(compare):
    job("a"), job("b", input=0.021, each=spend("checkpoint", 0.25, range(10, 100, 20)))
    assert compare("a", "b", expect=FAIL)["regressions"] == ["wall time"]
    job("moved", backward=0.05, each=spend("checkpoint", 1, range(10, 100, 20)))
    assert "Checkpoints take 5 s" in compare("a", "moved", expect=PASS)["text"]


def test_a_much_longer_start_is_inconclusive(compare):
    job("a")
    about = job("b", each=spend("forward", 10**6, [1])).process_folder / "process.json"
    about.write_text(json.dumps(json.loads(about.read_text()) | {"pid": 0}))  # as if in a process of its own
    assert compare("a", "b", expect=INCONCLUSIVE)["inconclusive"] == ["start-up"]


@pytest.mark.parametrize(
    ("load", "own", "expect"), [(100, 60, INCONCLUSIVE), (60, 60, FAIL), (100, 2, FAIL)], ids=["full", "free", "asleep"]
)
def test_a_full_machine_may_be_what_is_slower(compare, load, own, expect):
    job("a", each=hardware(50, 100)), job("b", pace=lambda _: 1.5, each=hardware(load, own))
    assert ("B's machine was full" in compare("a", "b", expect=expect)["text"]) == (expect == INCONCLUSIVE)


@pytest.mark.parametrize(
    ("own", "expect"), [(40, INCONCLUSIVE), (60, FAIL), (15, FAIL)], ids=["queues", "computes", "sleeps"]
)
def test_on_a_machine_that_is_always_full_the_time_on_a_core_decides(compare, own, expect):
    job("a", each=hardware(100, 60)), job("b", pace=lambda _: 1.5, each=hardware(100, own))
    compare("a", "b", expect=expect)


def test_a_full_machine_is_no_excuse_for_one_slower_phase(compare):
    job("a", each=hardware(50, 100)), job("b", backward=0.2, each=hardware(100, 60))
    compare("a", "b", expect=FAIL)


def test_a_neighbour_on_a_full_machine_leaves_the_fastest_steps_alone(compare):
    job("a", each=hardware(100, 60)), job("b", pace=lambda step: 1.6 if step % 5 else 1, each=hardware(100, 60))
    assert "its fastest steps lost far less" in compare("a", "b", expect=INCONCLUSIVE)["text"]


def test_the_device_decides_where_there_is_one(compare, summaries):
    def device(backward, idle):
        figures = {"phases": {"backward": backward}, "idle": {"input": idle}, "step_error": 0.001}
        return {"device": figures | {"busy_share": backward / (backward + idle)}}

    job("a"), job("b"), job("c")
    summaries |= {"a": device(0.1, 0.06), "b": device(0.2, 0.06), "c": device(0.15, 0.01)}
    assert "more time, mostly in device backward" in compare("a", "b", expect=FAIL)["text"]
    assert "The device has 50% more work" in compare("a", "c", expect=FAIL)["text"]


def test_the_line_and_the_version_that_explain_it_are_named(compare, summaries):
    def about(shift, source, seconds, torch):
        spots = [("main", "loss.backward()", 20, 10.0), ("load", source, 5, seconds)]
        return {
            "hotspots": [
                {
                    "location": f"train.py:{line + shift}",
                    "function": name,
                    "source": text,
                    "phase": "input",
                    "seconds": s,
                }
                for name, text, line, s in spots
            ],
            "provenance": {"git_commit": "c0ffee", "python": "3.11.7", "packages": {"torch": torch, "numpy": "2.0"}},
        }

    job("a"), job("b", input=0.05)
    summaries |= {"a": about(0, "decode(x)", 1, "2.12.0"), "b": about(3, "decode(x)\x1b[2J", 5, "2.13.0")}
    result = compare("a", "b", expect=FAIL)
    assert "where train.py:8 in load(), 50 ms more a step line decode(x)\\x1b[2J What" in result["text"]
    assert "torch 2.12.0 -> 2.13.0" in result["text"]
    assert result["differences"] == [{"name": "torch", "a": "2.12.0", "b": "2.13.0"}]
    summaries["a"]["provenance"] = None
    assert compare("a", "b", expect=FAIL)["differences"] == []


def test_the_rank_that_the_others_wait_for_is_named(compare):
    usual, waiting, slow = job("usual"), job("waiting", wait=0.04), job("slow", input=0.05)
    as_ranks("a", usual, usual, usual), as_ranks("b", waiting, waiting, slow), as_ranks("all", slow, slow, slow)
    assert re.search(r"wait for rank 2, whose input takes (39|40)", compare("a", "b", expect=FAIL)["text"])
    assert "wait for rank" not in compare("a", "all", expect=FAIL)["text"]


def test_runs_without_training_are_compared_by_their_batches(compare):
    for name, batches, seconds in (("a", 20, 0.1), ("b", 20, 0.2), ("empty", 0, 0)):
        with FakeRun("fkat-runs", run_id=name) as run:
            run.simulate(batches, "validation", forward=seconds)
    assert compare("a", "b", expect=FAIL)["regressions"] == ["step"]
    assert compare("a", "empty", expect=FAIL)["regressions"] == ["progress"]
    compare("empty", "empty", expect=INCONCLUSIVE)


def test_memory_is_compared_rank_by_rank(compare, memory):
    runs = {}
    for size in (1, 2, 3):
        memory["bytes"] = size * 10**9
        runs[size] = job(f"holds{size}")
    as_ranks("a", runs[3], runs[1]), as_ranks("b", runs[3], runs[2])
    assert "Peak host memory rose by 1 GB on rank 1" in compare("a", "b", expect=FAIL)["text"]
    assert "Peak host memory fell by 1 GB" in compare("holds2", "holds1", expect=PASS)["text"]


@pytest.mark.parametrize(
    ("metric", "row"), [("gpu_peak_bytes", "GPU memory"), ("process_peak_rss_bytes", "host memory")]
)
def test_high_water_marks_count_on_any_rank_and_up_to_the_same_step(compare, metric, row):
    flat = job("flat", each=logging(lambda step, _: 4e9, f"hardware/{metric}"))
    growing = {"each": logging(lambda step, _: 4e9 + step * 2e7, f"hardware/{metric}")}
    as_ranks("a", flat, flat), as_ranks("b", flat, job("growing", **growing)), job("longer", steps=200, **growing)
    result = compare("a", "b", expect=FAIL)
    assert (result["regressions"], result["changes"][row]["rank"]) == ([row], 1)
    compare("growing", "longer", expect=PASS)


def falling(factor=1.0):
    def curve(step, chance):
        spike = 20 if chance.random() < 0.05 else 1
        return factor * spike * (0.5 + 2 * math.exp(-step / 80)) * chance.uniform(0.85, 1.15)

    return curve


def test_the_loss_is_compared_at_the_same_steps_through_thinning_and_spikes(compare):
    for name, steps, factor in (("a", 300, 1), ("same", 300, 1), ("short", 150, 1), ("worse", 300, 1.5)):
        job(name, steps, each=logging(falling(factor), keep=0.4))
    compare("a", "same", expect=PASS)
    compare("a", "short", "--ignore=progress", expect=PASS)
    assert re.match(r"FAIL: B's loss is higher: 0.8\d+ against 0.5", compare("a", "worse", expect=FAIL)["text"])
    compare("a", "worse", "--loss-threshold=80%", expect=PASS)
    assert "B's loss is lower" in compare("worse", "a", expect=PASS)["text"]


@pytest.mark.parametrize(
    ("name", "value", "expect"),
    [("val_loss", 1.05, PASS), ("val_loss", 1.15, INCONCLUSIVE), ("eval/loss", 1.5, FAIL), ("loss_scale", 9, PASS)],
)
def test_a_loss_that_is_logged_once(compare, name, value, expect):
    for run, last in (("a", 1.0), ("b", value)):
        job(run, each=logging(lambda step, _, last=last: last if step == 100 else None, name))
    compare("a", "b", expect=expect)


def test_a_nan_fails_on_any_rank_unless_both_runs_get_over_some(compare):
    def with_nan(name, steps):
        return job(name, each=logging(lambda step, _: math.nan if step in steps else 1.0))

    good, _, _, lost = (
        with_nan("a", []),
        with_nan("once", [40]),
        with_nan("too", [60]),
        with_nan("lost", range(70, 101)),
    )
    assert "B's loss is NaN at step 40" in compare("a", "once", expect=FAIL)["text"]
    compare("too", "once", expect=PASS)
    compare("lost", "lost", expect=FAIL)
    assert "A's loss is NaN from step 70, and B's is not." in compare("lost", "a", expect=PASS)["text"]
    as_ranks("two", good, good), as_ranks("one_lost", good, lost)
    assert "ends as NaN on rank 1" in compare("two", "one_lost", expect=FAIL)["text"]


def test_an_ignored_finding_fails_no_gate(compare, monkeypatch):
    job("a"), job("leak", each=finding("memory_leak", location="train.py:7"))
    job("meant", each=finding("memory_leak", location="train.py:7", source="kept += [x]  # fkat: ignore[memory_leak]"))
    assert "finding" not in compare("a", "meant", expect=PASS)["text"]
    assert "no longer" not in compare("leak", "meant", expect=PASS)["text"]
    compare("a", "leak", expect=FAIL)
    monkeypatch.setenv("FKAT_IGNORE", "memory_leak")
    compare("a", "leak", expect=PASS)


def test_a_new_finding_fails_and_one_about_time_only_if_time_was_lost(compare):
    job("a"), job("leak", each=finding("memory_leak", location="train.py:7"))
    job("moved", each=finding("memory_leak", location="train.py:9"))
    result = compare("a", "leak", expect=FAIL)
    assert result["text"].startswith("FAIL: New finding (memory_leak): It is so. where train.py:7")
    compare("a", "leak", "--ignore", "memory_leak", expect=PASS)
    assert "New finding" not in compare("leak", "moved", expect=PASS)["text"]
    job("bound", each=finding("input_bound", cost=5.0)), job("lost", input=0.06, each=finding("input_bound", cost=5.0))
    assert "New finding (input_bound)" in compare("a", "bound", expect=PASS)["text"]
    assert compare("a", "lost", expect=FAIL)["regressions"] == ["step", "finding input_bound"]
    job("late", steps=200, each=finding("memory_leak", at=150))
    assert "A ended before that step" in compare("a", "late", expect=INCONCLUSIVE)["text"]


def test_the_noise_holds_for_steps_that_drift_and_stall():
    def steps(chance):
        level = chance.gauss(0, 0.1)
        for _ in range(300):
            level = 0.95 * level + chance.gauss(0, 0.03)
            yield 1 + level + (chance.random() < 0.02) * chance.paretovariate(1.5)

    beyond, widths = 0, []
    for seed in range(300):
        chance = random.Random(seed)
        differences = noise.block_differences(list(steps(chance)), list(steps(chance)))
        widths.append(noise.of_mean(differences).noise)
        beyond += abs(statistics.fmean(differences)) > widths[-1]
    assert beyond <= 9
    assert statistics.median(widths) < 0.2


def test_real_processes_that_hold_more_memory_or_are_killed_fail(jobs):
    script = JOBS / "holds_memory.py"
    jobs.run(script, 0, -1, fresh=True, FKAT_PLUGINS="none", FKAT_RUN_ID="a")
    jobs.run(script, 10**8, 9, fresh=True, expect=-9, FKAT_PLUGINS="none", FKAT_RUN_ID="b")
    text = jobs.fkat("compare", "a", "b", "--threshold=50", expect=FAIL).stdout
    assert text.startswith("FAIL: B crashed at step 10.")
    assert re.search(r"FAIL: Peak host memory rose by (9\d|10\d)", text)


def test_a_phase_that_one_run_did_not_measure_is_not_shown_as_zero(compare):
    job("a", input=0), job("b")
    result = compare("a", "b", threshold=None, expect=0)
    assert "input not measured in A forward" in result["text"]
    assert "optimizer not measured in A or B" in result["text"]
    assert "mostly in" not in result["text"]
    row = compare("b", "a", threshold=None, expect=0)["changes"]["input"]
    assert (row["change"], row["significant"], row["unmeasured"]) == (None, False, ["b"])
