"""The tutorial docs/writing-a-sink.md, followed as a reader would."""

import os
import re
import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[1] / "docs"
EXAMPLE = DOCS / "examples" / "fkat-sqlite"
BLOCKS = re.findall(r"```\w+\n(.*?)```", (DOCS / "writing-a-sink.md").read_text(), re.DOTALL)
TRAIN = """
    import fkat_core
    with fkat_core.Run(plugins="sqlite") as run:
        for batch in run.steps(range(3)):
            run.log_metrics({"loss": 0.5})
"""


def block(marker):
    (only,) = [text for text in BLOCKS if marker in text]
    return only


def losses():
    with closing(sqlite3.connect("runs.db")) as database:
        return database.execute("SELECT step, value FROM metrics WHERE name = 'loss' ORDER BY step").fetchall()


@pytest.mark.parametrize("name", ["fkat_sqlite.py", "pyproject.toml", "test_fkat_sqlite.py"])
def test_the_page_shows_the_examples_own_files(name):
    assert (EXAMPLE / name).read_text() in BLOCKS


def test_it_is_installed_discovered_and_passes_its_tests(jobs, tmp_path):
    install = ["install", "--no-deps", "--no-build-isolation", "--no-index", "--target", "site"]
    jobs.start_command(sys.executable, "-m", "pip", *install, shutil.copytree(EXAMPLE, tmp_path / "source")).wait()
    installed = {"PYTHONPATH": os.path.abspath("site"), "FKAT_RUN_ID": None}
    assert "Without one the sink is idle" in jobs.fkat("plugins", "sqlite", **installed).stdout

    jobs.write((EXAMPLE / "test_fkat_sqlite.py").read_text(), "test_conformance.py")
    jobs.write(block("FakeRun("), "test_fake_run.py")
    command = [sys.executable, "-m", "pytest", "-q", "test_conformance.py", "test_fake_run.py"]
    job = jobs.start_command(*command, PYTEST_DISABLE_PLUGIN_AUTOLOAD=1, **installed).wait(None)
    assert "2 passed" in job.stdout, job.stdout


@pytest.mark.parametrize("way", ["environment", "toml", "python"])
def test_it_runs_with_no_packaging(jobs, tmp_path, way):
    shutil.copy(EXAMPLE / "fkat_sqlite.py", tmp_path)
    if way == "environment":
        local = re.search(r'FKAT_LOCAL_PLUGINS="(.*)"', block("FKAT_LOCAL_PLUGINS"))[1]
        jobs.run(TRAIN, fresh=True, FKAT_LOCAL_PLUGINS=local, FKAT_SQLITE_PATH="runs.db")
    elif way == "toml":
        jobs.write(block("[sqlite]"), "fkat.toml")
        jobs.run(TRAIN, fresh=True)
    else:
        jobs.run(block("fkat_core.Run("), fresh=True, FKAT_PLUGINS="sqlite")
    assert losses() == [(1, 0.5), (2, 0.5), (3, 0.5)]
