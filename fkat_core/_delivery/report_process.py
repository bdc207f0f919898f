"""The process in which reports are made, so that they can neither hold the trainer's GIL nor crash it.

It starts once for a series of reports, and forks for each. Each line of its input names a file that describes a report,
and it answers with the fork's exit status.
"""

import contextlib
import importlib
import json
import os
import sys
from pathlib import Path

from fkat_core._plugins.discovery import import_file
from fkat_core._system.processes import exit_with_parent

OUTPUT = ".output"


def make(job_file: str) -> None:
    job = json.loads(Path(job_file).read_bytes())
    try:
        module = importlib.import_module(job["module"])
    except ModuleNotFoundError as error:
        if not job["module"].startswith(str(error.name)):
            raise
        module = import_file(Path(job["file"]), job["module"])
    function = getattr(module, job["function"])
    if function.__module__ != job["module"]:
        raise ValueError("it is no function of that module")
    function(Path(job_file).parent, **job["arguments"])


def serve(trainer: int) -> None:
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")  # if memory runs out, take us and not the job
    exit_with_parent(trainer)
    for job_file in map(json.loads, sys.stdin):
        child = os.fork()
        if child == 0:
            output = os.open(Path(job_file).with_name(OUTPUT), os.O_WRONLY)
            for descriptor, source in enumerate([os.open(os.devnull, os.O_RDONLY), output, output]):
                os.dup2(source, descriptor)
            make(job_file)
            return
        _, status = os.waitpid(child, 0)
        print(os.waitstatus_to_exitcode(status), flush=True)


if __name__ == "__main__":
    serve(int(sys.argv[1]))
