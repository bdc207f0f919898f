"""200 requests at random moments to 4 gloo ranks, one of them delayed. Do they always act on the same step?

Half of the trials have a collective in each step. In the others nothing holds the ranks together, as when NCCL's
host side runs ahead. A profile request goes through the run folder, and a stop comes from any one rank.
"""

import contextlib
import io
import itertools
import os
import random
import threading
import time
from datetime import timedelta

import torch
import torch.distributed as dist

from fkat_core import Run, hookimpl
from fkat_core._cli import main as fkat

RANKS, TRIALS = 4, 100


class Profiler:
    default_schedule, exclusive, window = "never", (), None

    @hookimpl
    @contextlib.contextmanager
    def on_schedule_fire(self, window):
        yield
        self.window = window.first_step, window.last_step


def trial(rank, number):
    chance, profiler = random.Random(number), Profiler()
    slow, stopper, delays = chance.randrange(RANKS), chance.randrange(RANKS), [chance.random() * 0.2 for _ in "ab"]

    def ask():
        time.sleep(delays[0])
        fkat(["profile", str(run.folder), "p", "--steps", "2"])
        while profiler.window is None:
            time.sleep(0.01)
        time.sleep(delays[1])
        run.request_stop("the benchmark")

    with Run(run_id=str(number), plugins="p", local_plugins={"p": profiler}) as run:
        asking = threading.Thread(target=ask if rank == stopper else None)
        asking.start()
        for _ in run.steps(itertools.count()):
            time.sleep(0.002 + 0.006 * (rank == slow) * random.random())
            if number % 2:
                dist.barrier()
        asking.join()
    results = [None] * RANKS
    dist.all_gather_object(results, (profiler.window, run.step))
    return results


def work(rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", rank=rank, world_size=RANKS, timeout=timedelta(seconds=60))
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        results = [trial(rank, number) for number in range(TRIALS)]
    if rank == 0:
        split = sum(
            len(set(answers)) > 1 or answers[0] is None for result in results for answers in zip(*result, strict=True)
        )
        print(f"{2 * TRIALS} requests on {RANKS} ranks: {split} disagreements, and no deadlock")


if __name__ == "__main__":
    from harness.jobs import free_port

    os.environ["MASTER_PORT"] = str(free_port())
    torch.multiprocessing.spawn(work, nprocs=RANKS)
