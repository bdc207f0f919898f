"""Keeps metrics, tags and artifacts in an SQLite file."""

import sqlite3
from contextlib import closing
from pathlib import Path

import attrs

from fkat_core import StandAside, hookimpl, option

SCHEMA = """
CREATE TABLE IF NOT EXISTS metrics (run, name, step, time, value, UNIQUE (run, name, step, time, value));
CREATE TABLE IF NOT EXISTS tags (run, name, value, UNIQUE (run, name));
CREATE TABLE IF NOT EXISTS artifacts (run, key, content, UNIQUE (run, key));
"""


class SqliteSink:
    """Keeps metrics, tags and artifacts in an SQLite file."""

    @attrs.frozen
    class Options:
        path: Path | None = option(None, "The database. Without one the sink is idle")

    def __init__(self, options):
        self.path = options.path
        self.points = []

    @hookimpl
    def on_start(self):
        if self.path is None:
            raise StandAside

    @hookimpl
    def publish_metrics(self, run, metrics):
        self.points += [(run.id, name, metrics.step, metrics.time, value) for name, value in metrics.by_rank.items()]

    @hookimpl
    def flush_sink(self):
        points, self.points = self.points, []  # first, because after a failure they all come again
        if points:
            self.insert("metrics", points)

    @hookimpl
    def publish_tags(self, run, tags):
        self.insert("tags", [(run.id, name, value) for name, value in tags.items()])

    @hookimpl
    def publish_artifact(self, run, artifact):
        self.insert("artifacts", [(run.id, artifact.key, artifact.path.read_bytes())])

    def insert(self, table, rows):
        with closing(sqlite3.connect(self.path)) as database, database:
            database.executescript(SCHEMA)
            database.executemany(f"INSERT OR REPLACE INTO {table} VALUES ({', '.join('?' * len(rows[0]))})", rows)
