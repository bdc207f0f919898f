import gc
import itertools
import threading
import time

import fkat_core


class Litter:
    def __init__(self):
        self.cycle = self

    def __del__(self):
        time.sleep(0.001)  # gives up the GIL, as freeing a tensor does


def narrow(n):
    return narrow(n - 1) if n else time.sleep(0.0002)


def wide(n, a=1, b=2, c=3, d=4, e=5):
    return wide(n - 1) if n else time.sleep(0.0002)


def train():
    while True:
        narrow(30)
        wide(30)


thread = threading.Thread(target=train, daemon=True)
thread.start()
for threshold in itertools.islice(itertools.cycle(range(5, 40)), 1000):
    gc.collect(0)
    gc.set_threshold(threshold)
    Litter()
    stack = fkat_core.frames_of(fkat_core.current_frames()[thread.ident])
    Litter()
    copied = fkat_core.stack_of(thread.ident)
print(stack[0].function, copied[0].function, gc.isenabled())
