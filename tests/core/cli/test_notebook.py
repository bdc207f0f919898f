"""Runs in a real Jupyter kernel, which is reached through sockets in the file system."""

import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import pytest
from jupyter_client import BlockingKernelClient
from jupyter_client.connect import write_connection_file

from fkat_core import RunFolder, summarize
from harness.jobs import PATIENCE, Jobs

_SOURCE = (Path(__file__).parent / "jobs" / "notebook_cells.py").read_text()
CELLS = dict(cell.split("\n", 1) for cell in _SOURCE.split("# %% ")[1:])


class Cell(NamedTuple):
    """What running one has left."""

    name: str
    sent_at: float
    shown: list[dict[str, str]]
    stderr: str
    error: str | None
    runs: list[Path]

    @property
    def summary(self):
        (folder,) = self.runs
        return summarize(folder)


def run_cell(client, runs, code):
    messages = []
    earlier = set(runs.glob("[!.]*"))
    sent_at = time.time()
    reply = client.execute_interactive(code, output_hook=messages.append, timeout=PATIENCE)["content"]
    shown = [message["content"]["data"] for message in messages if message["msg_type"] == "display_data"]
    stderr = "".join(message["content"]["text"] for message in messages if message["content"].get("name") == "stderr")
    new_runs = sorted(set(runs.glob("[!.]*")) - earlier)
    return Cell(f"In[{reply['execution_count']}]", sent_at, shown, stderr, reply.get("ename"), new_runs)


@pytest.fixture(scope="module")
def notebook(tmp_path_factory, zygote):
    """The cells by name: first some without the extension, and then some with it."""
    jobs = Jobs(tmp_path_factory.mktemp("notebook"), zygote)
    with tempfile.TemporaryDirectory() as sockets:  # whose paths have to be short
        connection, _ = write_connection_file(f"{sockets}/kernel.json", ip=f"{sockets}/kernel", transport="ipc")
        command = [sys.executable, "-m", "ipykernel_launcher", "-f", connection]
        (jobs.folder / "fkat.toml").write_text('plugins = ["crash", "loop"]\n')
        jobs.start_command(*command, FKAT_RUN_ID=None, IPYTHONDIR=sockets)
        client = BlockingKernelClient(connection_file=connection)
        client.load_connection_file()
        client.start_channels(hb=False)

        def run(code):
            return run_cell(client, jobs.folder / "fkat-runs", code)

        try:
            client.wait_for_ready(PATIENCE)
            cells = {name: run(CELLS[name]) for name in ("setup", "block", "open")}
            time.sleep(1)
            cells["close"] = run(CELLS["close"])
            cells["load"] = run("%load_ext fkat_core")
            for name in ("setup", "train", "fail", "train", "validate", "validate", "block"):
                cells[f"{name} again" if name in cells else name] = run(CELLS[name])
            yield cells
        finally:
            client.stop_channels()
            jobs.end_all()


def test_a_block_shows_its_summary_and_its_loss(notebook):
    text, chart = notebook["block"].shown
    assert "finished: 6 steps" in text["text/plain"]
    assert "It is <odd>.  [odd]" in text["text/plain"]
    curve = ElementTree.fromstring(chart["image/svg+xml"]).findall("{*}path")[-1]
    assert len(curve.get("d").split("L")) == 6


@pytest.mark.parametrize("name", ["block", "train", "train again"])
def test_a_run_begins_no_earlier_than_its_cell_and_is_named_for_it(notebook, name):
    cell = notebook[name]
    assert cell.summary["started"] >= cell.sent_at
    assert cell.summary["command"] == [cell.name]


def test_time_between_the_cells_of_one_run_is_no_part_of_training(notebook):
    summary = notebook["open"].summary
    assert (summary["steps"], summary["findings"]) == (12, [])
    assert summary["time"]["prompt"] > summary["time"].get("epoch_start", 0)


@pytest.mark.parametrize("name", ["load", "setup again"])
def test_a_cell_that_does_not_train_shows_and_leaves_nothing(notebook, name):
    cell = notebook[name]
    assert (cell.shown, cell.stderr, cell.error, cell.runs) == ([], "", None, [])


@pytest.mark.parametrize("name", ["train", "train again", "block again"])
def test_with_the_extension_each_cell_that_trains_is_one_whole_run(notebook, name):
    cell = notebook[name]
    summary = cell.summary
    assert (summary["status"], summary["steps"], summary["unmeasured"]) == ("finished", 6, [])
    assert (summary["plugin_errors"], len(cell.shown)) == ([], 2)
    assert RunFolder(cell.runs[0]).processes[0].last_event("end")


@pytest.mark.parametrize("name", ["validate", "validate again"])
def test_a_validation_loss_has_its_plain_name_in_each_cells_run(notebook, name):
    lines = RunFolder(notebook[name].runs[0]).ranks[0].metrics()
    assert {name for line in lines for name in line.values if name.startswith("val")} == {"val_loss"}


def test_the_extension_may_be_loaded_under_fkat_run(jobs):
    jobs.fkat("run", Path(__file__).parent / "jobs" / "loads_the_extension.py", FKAT_PLUGINS="loop", IPYTHONDIR=".")
    assert jobs.summary()["steps"] == 3


def test_an_error_fails_its_run_at_a_line_that_is_named_by_cell(notebook):
    cell = notebook["fail"]
    crash = cell.summary["crash"]
    line = CELLS["setup"].splitlines().index("        loss = nn.functional.mse_loss(net(x), y)") + 1
    assert (cell.error, crash["step"]) == ("TypeError", 4)
    assert crash["location"] == f"{notebook['setup again'].name}:{line}"
    assert f'File "{cell.name}", line 1' in crash["stack"]
    assert f"  where  {crash['location']}\n" in cell.shown[0]["text/plain"]
