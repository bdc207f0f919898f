"""What differs between two real runs of a job that was edited in between."""

import json
from pathlib import Path

import pytest

from harness.jobs import Jobs

JOB = Path(__file__).with_name("jobs") / "edited.py"
SHARED = ["--config", "config.yaml", "--credentials", "account.yaml", *(f"--option-{n}=value" for n in range(40))]
LONG = "/data/" + "a-long-path/" * 20


@pytest.fixture(scope="module")
def runs(tmp_path_factory, zygote):
    jobs = Jobs(tmp_path_factory.mktemp("edited"), zygote)
    for name, number, word in (("a", 1, "first"), ("b", 2, "other")):
        script = jobs.write(JOB.read_text().replace("first", word).replace("* layers", f"* {number} * layers"))
        jobs.write(f"FACTOR = {number}  # \x1b[2J [bold]\n", "layers.py")
        jobs.write(f"IS_LATE = {number}\n", "late.py")
        jobs.write(f"WAITS = 'CANARY {word}'\n", "credentials.py")
        jobs.write(f"id: CANARY {word}\n", "account.yaml")
        jobs.write(f"depth: {number}\npassword: CANARY{word}\n", "config.yaml")
        arguments = [
            *SHARED,
            "--lr",
            number / 10,
            f"--jwt=CANARY-{word}",
            f"data={LONG}{word}",
            *["--amp"][: number - 1],
        ]
        variables = {"WIDTH": number, "OMP_NUM_THREADS": number, "UNRELATED": number}
        jobs.run(script, *arguments, fresh=True, FKAT_RUN_ID=name, **variables)
    jobs.text = jobs.fkat("compare", "a", "b").stdout
    jobs.result = json.loads(jobs.fkat("compare", "a", "b", "--json").stdout)
    yield jobs
    jobs.end_all()


def test_it_leads_with_the_arguments_that_differ_however_long_the_command(runs):
    assert [" ".join(line.split()) for line in runs.text.splitlines()[:6]] == [
        "What differs from A to B:",
        "--lr 0.1 -> 0.2",
        "data ...ng-path/a-long-path/first -> ...ng-path/a-long-path/other",
        "--amp none -> given",
        "OMP_NUM_THREADS 1 -> 2",
        "WIDTH 1 -> 2",
    ]
    assert max(map(len, runs.text.splitlines())) <= 80


def test_the_changed_lines_are_those_of_the_code_and_the_configuration_that_ran(runs):
    changed = {edit["path"]: [line["text"] for line in edit["lines"]] for edit in runs.result["edits"]}
    assert changed == {
        "config.yaml": ["depth: 1", "depth: 2"],
        "train.py": [f'WIDTH = int(os.environ["WIDTH"]) * {number} * layers.FACTOR' for number in (1, 2)],
        "layers.py": [f"FACTOR = {number}  # \x1b[2J [bold]" for number in (1, 2)],
        "late.py": ["IS_LATE = 1", "IS_LATE = 2"],
    }
    assert "    +    1  FACTOR = 2  # \\x1b[2J [bold]\n" in runs.text


def test_no_secret_is_kept_though_the_job_names_one_only_at_its_end(runs):
    files = [path for path in (runs.folder / "fkat-runs").rglob("*") if path.is_file()]
    assert [path.name for path in files if b"CANARY" in path.read_bytes()] == []
    assert "CANARY" not in runs.text + json.dumps(runs.result)


def test_a_change_of_a_hash_is_named_though_hashes_are_hidden(jobs):
    script = "import fkat_core, pinned\nwith fkat_core.Run() as run: list(run.steps(range(9)))"
    for name, revision in (("a", "3f" * 20), ("b", "3f" * 20), ("c", "7c" * 20)):
        jobs.write(f'REVISION = "{revision}"', "pinned.py")
        jobs.run(script, fresh=True, FKAT_PLUGINS="source", FKAT_RUN_ID=name)
    assert "pinned.py" not in jobs.fkat("compare", "a", "b").stdout
    assert "pinned.py: a hash in it has changed" in jobs.fkat("compare", "a", "c").stdout


def test_the_source_that_is_kept_is_bounded_and_a_change_beyond_that_is_still_named(jobs):
    modules = [f"part{number}" for number in range(8)]
    script = f"import fkat_core, {', '.join(modules)}\nwith fkat_core.Run() as run: list(run.steps(range(9)))"
    for module in modules:
        jobs.write("# filler\n" * 20_000, f"{module}.py")
    jobs.run(script, fresh=True, FKAT_PLUGINS="source", FKAT_RUN_ID="a")
    jobs.write("# edited\n" * 20_000, "part7.py")
    jobs.run(script, fresh=True, FKAT_PLUGINS="source")
    assert "part7.py: changed, and too large to keep" in jobs.fkat("compare", "a", "run").stdout
    (kept,) = jobs.run_folder.rglob("source.evidence")
    assert kept.stat().st_size < 1_100_000
    assert [part["plugin"] for part in jobs.summary()["left_out"]] == ["source"]
