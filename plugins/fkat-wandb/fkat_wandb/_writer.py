"""Writes entries to an open `wandb.Run`, in whichever process has it."""

import contextlib
import glob
import os
import re
from pathlib import Path
from typing import Any

from fkat_core.toolkit import copy_atomically
from fkat_wandb._tags import TagList

STEP = "fkat/step"
_MAX_TAG = 64


class Writer:
    """Turns the spool's entries into calls of a W&B run, and reads the run's tags."""

    def __init__(self, run: Any, own_rows: bool) -> None:
        self._run = run
        self._own_rows = own_rows
        self._defined: set[str] = set()
        self._listed: set[str] = set()
        self._tags = TagList(run)

    def write(self, entry: dict[str, Any]) -> str | None:
        """Write one entry to the run. Returns None, or a message if the entry had to be left out."""
        if "values" in entry:
            self._log(entry["values"], entry["step"], entry["time"])
        if "file" in entry:
            try:
                self._save(Path(entry["file"]), entry["name"])
            except OSError as error:  # trying again would hold up the crash report behind it
                return f"{entry['name']} is only in the run folder, as W&B's folder cannot take it ({error.strerror})."
        if "summary" in entry:
            self._run.summary.update(entry["summary"])
        if "tags" in entry:
            self._set_tags(entry["tags"])
        return None

    def read_tags(self) -> dict[str, str]:
        tags = dict(map(_parse_tag, self._tags.read()))
        self._listed = set(tags)
        return tags

    def _log(self, values: dict[str, float], step: int, time: float) -> None:
        """Log the values, with our step as a field: W&B drops a row whose own step goes back, as after a resume."""
        if not self._defined:
            self._run.define_metric(STEP, hidden=True)
        for name in values.keys() - self._defined:
            if "*" not in name:  # which would be a pattern
                self._run.define_metric(name, step_metric=STEP, step_sync=False)
            self._defined.add(name)
        if self._own_rows:
            self._run.log({**values, STEP: step, "_timestamp": time})
        else:
            self._run.log({**values, STEP: step}, commit=False)

    def _save(self, source: Path, name: str) -> None:
        """Put the file in W&B's folder and upload it. `save` alone would leave a symlink to the run folder."""
        copy_atomically(source, Path(self._run.dir, name), link=True)
        pattern = os.path.join(self._run.dir, glob.escape(name))
        self._run.save(pattern, base_path=self._run.dir, policy="now")

    def _set_tags(self, tags: dict[str, str]) -> None:
        self._run.summary.update({f"tags/{name}": value for name, value in tags.items()})
        # A tag from the run's page gets its new value there too, or `shutdown` would also stop the requeued job.
        answers = {name: f"{name}={tags[name]}"[:_MAX_TAG] for name in self._listed & tags.keys()}
        if answers:
            self._replace_listed(answers)

    def _replace_listed(self, answers: dict[str, str]) -> None:
        with contextlib.suppress(Exception):  # the list that was read last will do
            self._tags.read()
        listed = []
        for tag in self._tags.latest:
            name, _ = _parse_tag(tag)
            answer = answers.get(name, tag)
            if answer not in listed:
                listed.append(answer)
        self._tags.latest = listed
        self._run.tags = listed


def _parse_tag(tag: str) -> tuple[str, str]:
    """`name=value` or `name:value`. A bare name has the value "true"."""
    name, *rest = re.split(r"\s*[=:]\s*", tag.strip(), maxsplit=1)
    value = rest[0] if rest else "true"
    return name, value
