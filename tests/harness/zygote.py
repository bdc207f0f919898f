"""Imports torch and Lightning once, then forks a real process for each job, which saves each about 8 seconds.

Each line of input describes a job. A keeper process waits for it and writes down its exit status.
"""

import atexit
import builtins
import ctypes
import gc
import json
import multiprocessing
import os
import signal
import sys
from pathlib import Path

gc.disable()  # collecting would double the time of these imports
earlier = set(sys.modules)
import lightning  # noqa: E402, F401
import torch._dynamo  # noqa: E402, F401  (every optimizer imports it)
from lightning.pytorch.utilities import rank_zero_only  # noqa: E402


class Spared:
    """Libraries that a job's exit does not take apart, which would cost more than most jobs do.

    The rest of the exit is real: threads are joined, atexit runs, and the job's and fkat's modules are finalised.
    """

    def __init__(self, names):
        self.modules = {name: sys.modules[name] for name in names if name.split(".")[0] not in sys.stdlib_module_names}
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.modules))

    def __del__(self):
        # Newer Pythons also drop the exit handlers, and so this, as a child of multiprocessing starts.
        for name in self.modules if sys.is_finalizing() else ():
            sys.modules.pop(name, None)


def spare_the_libraries():
    # Python drops `_` once no other thread can run, and just before it clears each module in sys.modules.
    held = [Spared(sys.modules.keys() - earlier)]
    atexit.register(lambda: setattr(builtins, "_", held.pop()))
    # These run last first, so what a job loads keeps its C++ destructors.
    if hasattr(libc := ctypes.CDLL(None), "on_exit"):
        libc.on_exit(libc._exit, None)
        libc["__cxa_atexit"](libc.fflush, None, None)


def next_job():
    """Returns only in a job's own process."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    gc.freeze()
    gc.enable()
    for line in sys.stdin:
        job = json.loads(line)
        if os.fork():
            continue
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        if pid := os.fork():
            Path(job["files"] + ".pid").write_text(f"{pid}\n")
            status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            Path(job["files"] + ".status").write_text(f"{status}\n")
            os._exit(0)
        return job
    os._exit(0)


if __name__ == "__main__":  # the differential tests compare whole exits
    spare_the_libraries()
# The tests' jobs were written for workers that are forked unless they say otherwise, as before Python 3.14.
multiprocessing.context._default_context._default_context = multiprocessing.get_context("fork")
job = next_job()
os.setsid()
os.chdir(job["cwd"])
os.environ.clear()
os.environ.update(job["env"])
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
for descriptor, suffix in ((1, ".out"), (2, ".err")):
    os.dup2(os.open(job["files"] + suffix, os.O_WRONLY | os.O_APPEND), descriptor)
signal.signal(signal.SIGINT, signal.default_int_handler)
rank_zero_only.rank = int(os.environ.get("RANK", 0))
sys.argv = job["argv"]
sys.path[:1] = [os.path.dirname(sys.argv[0]), *os.environ["PYTHONPATH"].split(os.pathsep)]
script = sys.modules["__main__"] = type(sys)("__main__")
script.__file__ = sys.argv[0]
exec(compile(Path(sys.argv[0]).read_bytes(), sys.argv[0], "exec"), vars(script))
