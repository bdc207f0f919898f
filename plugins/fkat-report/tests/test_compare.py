import json
import random
import re

from fkat_core._cli import main
from fkat_core.testing import FakeRun


def job(name, steps=60, seed=0, slow_step=None, **phases):
    chance = random.Random(seed)
    with FakeRun("fkat-runs", run_id=name) as run:
        for step in run.steps(range(1, steps + 1)):
            for phase, seconds in ({"input": 0.01, "forward": 0.05, "backward": 0.1} | phases).items():
                with run.phase(phase):
                    run.clock.advance(seconds * chance.uniform(0.8, 1.2) + 5 * (step == slow_step))
    return run


def test_compare_names_the_phase_and_gates_on_the_threshold(capsys, monkeypatch):
    monkeypatch.setattr(
        "fkat_core._system.processes.resident_bytes", lambda: 10**8
    )  # pytest's own would count as a change
    job("a"), job("same", seed=1, slow_step=30), job("slower", seed=2, input=0.05)
    assert main(["compare", "a", "same", "--threshold", "10%"]) == 0
    assert "Step time is the same, within noise." in capsys.readouterr().out
    assert main(["compare", "a", "slower"]) == main(["compare", "a", "slower", "--threshold", "40"]) == 0
    assert re.search(r"B's steps take 2\d% more time, mostly in input", capsys.readouterr().out)
    assert main(["compare", "slower", "a", "--threshold", "10"]) == 0
    capsys.readouterr()
    assert main(["compare", "a", "slower", "--threshold", "10", "--json"]) == 1
    result = json.loads(capsys.readouterr().out)
    assert result["regressions"] == ["step"]
    assert [name for name in ("input", "forward", "backward") if result["changes"][name]["significant"]] == ["input"]


def test_compare_notices_memory(jobs):
    script = """
        import sys, fkat_core
        held = b"x" * int(sys.argv[1])
        with fkat_core.Run() as run:
            list(run.steps(range(10)))
    """
    for name, size in (("a", 0), ("b", 100_000_000)):
        jobs.run(script, size, fresh=True, FKAT_PLUGINS="none", FKAT_RUN_ID=name)
    assert re.search(
        r"Peak host memory rose by (9\d|10\d)", jobs.fkat("compare", "a", "b", "--threshold=50", expect=1).stdout
    )


def test_compare_refuses_a_run_that_is_too_short(capsys):
    job("a"), job("short", steps=3)
    assert main(["compare", "a", "short"]) == 2
    assert "a comparison needs 5" in capsys.readouterr().err
