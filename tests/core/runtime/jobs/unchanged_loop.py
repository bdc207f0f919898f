"""A plain loop that has a fault at its fifth step. The arguments name the fault, and the function that starts it."""

import contextlib
import multiprocessing
import os
import sys
import threading
import weakref

import torch
import torch.distributed as dist

from fkat_loop._attach import attach
from harness.tiny import loader, network

attach()  # as `fkat run` does on the import of torch, which has already happened in a forked job

fault = sys.argv[1]
losses = []


def train(*_):
    model = network()
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step, (x, y) in enumerate(loader(8), 1):
        loss = torch.nn.functional.mse_loss(model(x), y)
        if step == 5 and os.environ.get("RANK", "1") == "1":
            losses.append(weakref.ref(loss))
            match fault:
                case "key_error":
                    raise KeyError("label")  # key_error
                case "exit_with_text":
                    sys.exit("diverged")  # exit_with_text
                case "exit_1":
                    sys.exit(1)  # exit_1
                case "exit_3":
                    sys.exit(3)  # exit_3
                case "builtin_exit":
                    exit(3)  # builtin_exit
                case "system_exit":
                    raise SystemExit(1)
                case "os_exit":
                    os._exit(0)
                case "break":
                    break
        loss.backward()
        optimizer.step()


def with_finally():
    try:
        train()
    finally:
        print("tidy")


def exiting_on_error():
    try:
        train()
    except KeyError:
        sys.exit(2)


def in_child():
    child = multiprocessing.get_context("fork").Process(target=train)
    child.start()
    child.join()


def in_torch_child():
    torch.multiprocessing.start_processes(train, start_method="fork")


def in_thread():
    threading.Thread(target=train).start()


def catching_exit():
    with contextlib.suppress(SystemExit):
        train()
    assert losses[0]() is None


def catching_exit_then_exiting():
    catching_exit()
    sys.exit()


def catching_exit_then_raising():
    catching_exit()
    raise SystemExit(0)


globals()[sys.argv[2]]()
if "then_raising" in sys.argv:
    raise SystemExit(0)
