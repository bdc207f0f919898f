"""Counts the local variables that outlive their function, while another thread samples the stack without pause."""

import sys
import threading
import weakref

import fkat_core


class Activation:
    pass


def forward():
    activation = Activation()
    for _ in range(50):
        pass
    return weakref.ref(activation)


def sample(thread):
    while len(samples_in_forward) < 300:
        stack = fkat_core.stack_of(thread)
        if stack[-1].function == "forward":
            samples_in_forward.append(stack)


samples_in_forward = []
sys.setswitchinterval(1e-6)
sampler = threading.Thread(target=sample, args=[threading.get_ident()])
sampler.start()
outliving = 0
while sampler.is_alive():
    outliving += forward()() is not None
print(outliving, len(samples_in_forward))
