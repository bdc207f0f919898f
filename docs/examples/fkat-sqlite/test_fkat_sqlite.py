import sqlite3
from contextlib import closing

from fkat_core import Metrics
from fkat_core.testing import Delivered, check_sink


def test_conformance(tmp_path):
    def read_back(run):
        with closing(sqlite3.connect(tmp_path / "runs.db")) as database:
            points = database.execute("SELECT name, value, step, time FROM metrics")
            return Delivered(
                metrics=[Metrics({name: value}, step, 0, time) for name, value, step, time in points],
                artifacts=dict(database.execute("SELECT key, content FROM artifacts")),
                tags=dict(database.execute("SELECT name, value FROM tags")),
            )

    check_sink("sqlite", {"path": tmp_path / "runs.db"}, read_back, tmp_path)
