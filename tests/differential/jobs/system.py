"""Signals, streams, processes, threads and the interpreter."""

import asyncio
import concurrent.futures
import contextlib
import gc
import io
import logging
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import threading
import time
import warnings
from pathlib import Path

import torch

from differential.catalogue import job
from differential.training import Samples, digest


@job(quick="transformers")
def signal_handlers(t):
    numbers = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP, signal.SIGINT)
    for number in numbers:
        signal.signal(number, lambda number, frame: print("got", number, t.step))
    yield lambda: signal.raise_signal(numbers[t.step % 4])


@job()
def handles_sigterm_and_goes_on(t):
    signal.signal(signal.SIGTERM, lambda number, frame: print("got", number))
    # Lightning would stop, so there the job takes the signal back.
    handler = signal.getsignal(signal.SIGTERM)

    def during():
        if t.bridge == "lightning":
            signal.signal(signal.SIGTERM, handler)
        if t.step == 5:
            signal.raise_signal(signal.SIGTERM)

    yield during


@job()
def alarms(t):
    def ring(number, frame):
        raise TimeoutError

    signal.signal(signal.SIGALRM, ring)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.02)
        time.sleep(60)
    except TimeoutError:
        print("rang")


@job(quick="loop")
def blocked_signals(t):
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    os.kill(os.getpid(), signal.SIGUSR1)
    time.sleep(0.01)
    print(signal.sigtimedwait([signal.SIGUSR1], 5).si_signo)
    print(signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGUSR1]))


@job(quick="loop")
def ignores_its_children(t):
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    yield


@job(quick="lightning")
def asyncio_with_signals(t):
    async def main():
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR2, (event := asyncio.Event()).set)
        signal.raise_signal(signal.SIGUSR2)
        await asyncio.wait_for(event.wait(), 60)
        return await asyncio.to_thread(t.net, torch.ones(1, 16))

    print(digest(asyncio.run(main())))


@job()
def trains_inside_asyncio(t):
    async def main(train=t.train):
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR2, (event := asyncio.Event()).set)
        train(t)
        await asyncio.wait_for(event.wait(), 60)

    t.train = lambda t: asyncio.run(main())
    yield lambda: t.step == 5 and signal.raise_signal(signal.SIGUSR2)


@job()
def trains_on_a_thread(t):
    with concurrent.futures.ThreadPoolExecutor() as pool:
        t.train = lambda t, train=t.train: pool.submit(train, t).result()
        yield


@job()
def forward_on_a_thread(t):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        t.loss = lambda *arguments, loss=t.loss: pool.submit(loss, *arguments).result()
        yield


@job()
def joins_every_thread(t):
    threading.Thread(target=print, args=["from a thread"]).start()
    for thread in threading.enumerate():
        if thread is not threading.current_thread() and "tqdm" not in type(thread).__module__:
            thread.join()


@job(quick="loop")
def forks(t):
    sys.stdout.flush()
    if not (child := os.fork()):
        print(digest(t.net(torch.ones(1, 16))), flush=True)
        os._exit(t.step)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))


@job("loop", quick="loop")
def forked_children_exit_normally(t):
    sys.stdout.flush()
    if not (child := os.fork()):
        sys.exit(3)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))


@job()
def waits_for_all_its_children(t):
    def hang(number, frame):
        raise TimeoutError("os.wait() waits for a child that the job did not start")

    signal.signal(signal.SIGALRM, hang)
    os.posix_spawnp("true", ["true"], os.environ)
    signal.alarm(20)
    with contextlib.suppress(ChildProcessError):
        while True:
            print(os.wait()[1])
    signal.alarm(0)


@job()
def process_pools(t):
    with multiprocessing.get_context("fork").Pool(2) as pool:
        print(pool.map(abs, range(-t.step, 0)))
        if t.bridge == "lightning":  # whose own handler keeps the pool from ending its workers with SIGTERM
            pool.close()
            pool.join()
    print(multiprocessing.active_children())


@job()
def terminates_a_child(t):
    (child := multiprocessing.get_context("fork").Process(target=time.sleep, args=[1000])).start()
    time.sleep(0.1)
    child.terminate()
    child.join(5)
    print(child.exitcode)
    child.kill()


@job(quick="loop")
def subprocesses(t):
    """A child inherits signal masks, ignored signals and descriptors."""
    print(subprocess.check_output("grep -E 'SigBlk|SigIgn' /proc/self/status; ls /proc/self/fd", shell=True))
    print(subprocess.check_output(["ls", "/proc/self/fd"], close_fds=False))
    print(subprocess.check_output([sys.executable, "-c", "import sys; print('torch' in sys.modules)"]))


@job(quick="transformers")
def forked_workers(t):
    t.loader_options = {"num_workers": 2}
    yield


@job("loop", "lightning")
def spawned_workers(t):
    t.loader_options = {"num_workers": 1, "multiprocessing_context": "spawn"}
    yield


def short_epochs(t, **options):
    t.data, t.loader_options = Samples(12), options
    if t.bridge == "lightning":
        t.options = {"max_steps": t.steps}
    elif t.bridge == "loop":
        loader = t.loader()
        t.loader = lambda: (batch for _ in range(t.steps // 3 + 1) for batch in loader)


@job()
def persistent_workers(t):
    short_epochs(t, num_workers=2, persistent_workers=True)
    yield


@job()
def new_workers_in_each_epoch(t):
    short_epochs(t, num_workers=1)
    yield


@job()
def closes_its_streams(t):
    logging.disable()  # or Lightning writes there

    def during():
        if t.step == 3:
            sys.stderr.close()
            sys.stdin.close()

    yield during


@job()
def broken_pipe(t):
    """As after `2>&1 | head`, in a job that has restored SIGPIPE and writes nothing there."""
    logging.disable()  # or Lightning writes there

    def during():
        if t.step == 2:
            signal.signal(signal.SIGPIPE, signal.SIG_DFL)
            reader, writer = os.pipe()
            os.dup2(writer, 2)
            os.close(reader)

    yield during


@job()
def captures_its_output(t):
    with contextlib.redirect_stdout(io.StringIO()) as captured:
        yield lambda: print(t.step)
    print(captured.getvalue())


@job()
def logs_to_a_file(t):
    logging.basicConfig(filename="job.log", level=logging.INFO, format="%(name)s %(message)s", force=True)
    yield lambda: logging.info("step %d", t.step)


@job(quick="lightning")
def warnings_as_errors(t):
    with warnings.catch_warnings():
        yield lambda: warnings.simplefilter("error")


@job()
def collector_off(t):
    gc.freeze()
    gc.disable()
    yield lambda: print(gc.isenabled(), gc.get_threshold())


@job()
def looks_for_leaks(t):
    """A common snippet, which touches every object."""
    gc.collect()
    print(sum(isinstance(item, torch.nn.Linear) for item in gc.get_objects()))


@job(quick="transformers")
def changes_folder(t):
    os.mkdir("deeper")
    os.chdir("deeper")
    os.umask(0o077)
    Path("step").write_text(str(t.step))


@job()
def deep_recursion(t):
    def descend(depth):
        return descend(depth - 1) if depth else t.net(torch.ones(1, 16))

    sys.setrecursionlimit(6000)
    print(digest(descend(5000)))


@job()
def few_descriptors(t):
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))

    def during():
        with contextlib.ExitStack() as stack:
            print(len([stack.enter_context(open(os.devnull)) for _ in range(64)]))

    yield during


@job()
def reads_global_settings(t):
    print(sys.getswitchinterval(), sys.getrecursionlimit(), sys.gettrace(), threading.stack_size(), os.nice(0))
    print(torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled(), logging.root.handlers)
    print(multiprocessing.get_start_method(allow_none=True), os.sched_getaffinity(0), gc.get_threshold())


@job()
def keeps_its_environment(t):
    before = dict(os.environ)
    yield
    print(sorted(name for name, value in os.environ.items() - before.items() if "FKAT" not in name))
