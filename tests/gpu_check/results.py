"""The result file, which is whole at every moment, and the table that is printed from it."""

import collections
import contextlib
import datetime
import json
import threading
import zipfile

_TAIL = 12_000


def output_in(folder):
    """The end of all that an item's processes wrote, and those of any tests that it ran."""
    paths = sorted(path for path in folder.glob("**/.jobs/*") if path.suffix in (".out", ".err"))
    texts = {str(path.relative_to(folder)): path.read_text(errors="replace")[-_TAIL:] for path in paths}
    return {name: text for name, text in texts.items() if text}


def row(name, item):
    seconds = f"{item['seconds']:.0f} s" if "seconds" in item else ""
    return f"{name:48} {item['outcome']:8} {seconds:>5}  {item.get('note', '').partition(chr(10))[0][:110]}".rstrip()


class Results:
    def __init__(self, path):
        self.path, self.content = path, {}
        self._lock = threading.Lock()

    def read(self):
        self.content = json.loads(self.path.read_text())
        return self

    def begin(self, **facts):
        self.path.parent.mkdir(parents=True, exist_ok=True)
        started = datetime.datetime.now().astimezone().isoformat(timespec="seconds")
        self.set(passed=False, problem="it has not ended", started=started, device=None, **facts, items={})

    def set(self, **facts):
        with self._lock:
            self.content |= facts
            self._write()

    def set_item(self, name, **facts):
        with self._lock:
            self.content["items"][name] = facts
            self._write()

    def end(self, reason, folder, seconds):
        """After the runner, which leaves a `problem` of its own if it could not begin."""
        items = self.read().content["items"]
        for name, item in items.items():
            if item["outcome"] == "running":
                item |= {"outcome": "cut off", "output": output_in(folder / name)}
        problem = reason or self.content["problem"]
        passed = not problem and all(item["outcome"] in ("passed", "skipped") for item in items.values())
        self.set(passed=passed, problem=problem, seconds=round(seconds))

    def keep_run_folders(self, folder):
        """Those of all items, in one file beside the result."""
        found = (path for name in self.content["items"] for path in (folder / name).glob("**/fkat-runs/**/*"))
        paths = sorted(path for path in found if path.is_file())
        if paths:
            archive = self.path.with_name(f"{self.path.stem}-runs.zip")
            with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as packed:
                for path in paths:
                    # The watcher of a job that was cut off is still tidying its folder.
                    with contextlib.suppress(FileNotFoundError):
                        packed.write(path, path.relative_to(folder))
            self.set(run_folders=str(archive))

    def table(self):
        """What follows the rows that were printed as their items ended."""
        content, items = self.content, self.content["items"]
        if not items:
            return content["problem"]
        counts = collections.Counter(item["outcome"] for item in items.values())
        lines = [row(name, item) for name, item in items.items() if item["outcome"] == "cut off"] + [""]
        lines += [f"Left out: {name}, for want of {', '.join(lacks)}" for name, lacks in content["left_out"].items()]
        lines += [f"Not tried: {', '.join(names)}: {reason}" for reason, names in self._not_tried().items()]
        lines += [f"The run folders are in {content['run_folders']}"] if "run_folders" in content else []
        lines += [f"Stopped: {content['problem']}"] if content["problem"] else []
        totals = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
        return "\n".join([*lines, f"{totals} in {content['seconds']} s. The details are in {self.path}"])

    def _not_tried(self):
        """The items' names, by the reason."""
        names = collections.defaultdict(list)
        for name, item in self.content["items"].items():
            if item["outcome"] in ("skipped", "not run"):
                names[item.get("note", "the check was stopped first")].append(name)
        return names

    def _write(self):
        partial = self.path.with_name(self.path.name + ".partial")
        partial.write_text(json.dumps(self.content, indent=1, default=str) + "\n")
        partial.replace(self.path)
