import logging

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem
from moto.server import ThreadedMotoServer

from fkat_core import Run, RunFolder, current_run, summarize
from fkat_core._cli import main
from fkat_core.testing import Delivered, check_sink
from fkat_fsspec._destination import Destination
from harness.jobs import free_port, wait_until


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def read_back(folder):
    processes = RunFolder(folder).processes
    metrics = [metrics for process in processes for metrics in process.metrics()]
    return Delivered(metrics, contents(folder / "artifacts"), summarize(folder)["tags"])


class S3:
    def __init__(self):
        port = free_port()
        self.options = {"endpoint_url": f"http://127.0.0.1:{port}", "config_kwargs": {"retries": {"max_attempts": 0}}}
        self.server = ThreadedMotoServer("127.0.0.1", port, verbose=False)
        self.fs = fsspec.filesystem("s3", skip_instance_cache=True, use_listings_cache=False, **self.options)
        self.bucket = f"runs-{port}"
        self.settings = {"url": f"s3://{self.bucket}/all", "storage_options": self.options}

    def start(self):
        self.server.start()
        self.fs.mkdir(self.bucket)

    def contents(self, run):
        root = f"{self.bucket}/all/{run.id}/"
        # After an empty listing, s3fs asks about the root itself, and returns it if a file has come meanwhile.
        names = [name for name in self.fs.find(root) if name.startswith(root)]
        return {name.removeprefix(root): self.fs.cat_file(name) for name in names}


@pytest.fixture
def s3(monkeypatch):
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    s3 = S3()
    monkeypatch.setattr(type(s3.fs), "retries", 1)
    yield s3
    s3.server.stop()


def test_conformance(tmp_path):
    mirror = tmp_path / "a [mirror] é"
    check_sink("fsspec", {"url": mirror}, lambda run: read_back(mirror / run.id), tmp_path / "runs")
    assert contents(mirror) == contents(tmp_path / "runs")


def test_s3_follows_the_run_as_it_goes_and_is_complete_at_its_end(tmp_path, s3):
    s3.start()
    with Run(dir=tmp_path, plugins="fsspec", fsspec=s3.settings) as run:
        for step in run.steps(range(5)):
            if step == 2:
                run.log_artifact("big file.bin", bytes(9_000_000))
                wait_until(lambda: "artifacts/big file.bin" in s3.contents(run))
    assert s3.contents(run) == contents(run.folder)


def test_after_an_outage_sync_delivers_what_is_missing(tmp_path, s3, capsys):
    with Run(dir=tmp_path, plugins="fsspec", fsspec=s3.settings) as run:
        run.log_artifact("kept.txt", b"kept")
        list(run.steps(range(3)))
    assert capsys.readouterr().err.count("fkat: fsspec:") == 1
    assert main(["sync", str(run.folder)]) == 1

    s3.start()
    assert main(["sync", str(run.folder)]) == 0
    local = {name: data for name, data in contents(run.folder).items() if "/." not in name}
    assert s3.contents(run) == local

    s3.fs.rm_file(f"{s3.bucket}/all/{run.id}/artifacts/kept.txt")
    assert main(["sync", str(run.folder)]) == 0
    assert s3.contents(run) == local


def test_a_write_that_fails_halfway_shows_nothing(tmp_path, monkeypatch):
    def half(self, path, data):
        with open(path, "wb") as file:
            file.write(data[: len(data) // 2])
        assert [path for path in (tmp_path / "mirror").rglob("[!.]*") if path.is_file()] == []
        raise OSError("No space left on device")

    monkeypatch.setattr(LocalFileSystem, "pipe_file", half)
    with Run(dir=tmp_path / "runs", plugins="fsspec", fsspec={"url": tmp_path / "mirror"}) as run:
        list(run.steps(range(3)))
    assert contents(tmp_path / "mirror") == {}
    (error,) = summarize(run.folder)["plugin_errors"]
    assert "No space left" in error["message"]


def test_the_mirror_never_names_an_artifact_that_it_lacks(tmp_path, monkeypatch):
    put, lacking, late = Destination.put, [], []

    def put_while_the_job_logs(self, name, source):
        if name.endswith("process.json") and not late:
            late.append(current_run().log_artifact("late.txt", b"text"))
        put(self, name, source)
        if name.endswith("events.jsonl"):
            copy = tmp_path / "mirror/run"
            lacking.append([one["path"] for one in summarize(copy)["artifacts"] if not (copy / one["path"]).exists()])

    monkeypatch.setattr(Destination, "put", put_while_the_job_logs)
    with Run(dir=tmp_path / "runs", run_id="run", plugins="fsspec", fsspec={"url": tmp_path / "mirror"}):
        wait_until(lambda: lacking)
    assert (tmp_path / "mirror/run/artifacts/late.txt").exists()
    assert not any(lacking)


def test_credentials_reach_neither_the_terminal_nor_the_run_folder(tmp_path, capsys):
    url = f"ftp://me:hunter2@127.0.0.1:{free_port()}/runs"
    with Run(dir=tmp_path, plugins="fsspec", fsspec={"url": url}) as run:
        list(run.steps(range(3)))
    said = capsys.readouterr().err
    assert "cannot deliver" in said
    assert b"hunter2" not in said.encode() + b"".join(contents(run.folder).values())


def test_without_a_url_it_is_idle(tmp_path):
    with Run(dir=tmp_path, plugins="fsspec") as run:
        assert run.plugins == []
