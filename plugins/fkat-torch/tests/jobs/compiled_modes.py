"""Prints what Dynamo makes of functions that call wrapped ones. With the argument `wrapped`, they are."""

import io
import sys

import torch
from torch._dynamo.testing import CompileCounter

from fkat_torch.patching import wrap

model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Dropout())
scaler = torch.amp.GradScaler("cpu")
scaler.scale(torch.ones(1))
heard = []
if "wrapped" in sys.argv:
    wrap(torch.nn.Module, "train", lambda *_: heard.append("train"), is_traced=True)
    wrap(torch.nn.Module, "eval", lambda *_: heard.append("eval"), is_traced=True)
    wrap(torch.amp.GradScaler, "scale", lambda *_: heard.append("scale"), is_traced=True)
    wrap(torch, "save", lambda *_: heard.append("save"))


def with_a_default(x):
    model.train()
    return model(x)


def through_the_class(x):
    torch.nn.Module.eval(model)
    return model(x)


def scaled(x):
    return scaler.scale(model(x)) + 1


def saving(x):
    torch.save(x + 1, io.BytesIO())
    return x * 2


for function in (with_a_default, through_the_class, scaled, saving):
    counter = CompileCounter()
    compiled = torch.compile(function, backend=counter, fullgraph=function in (with_a_default, through_the_class))
    for _ in range(3):
        compiled(torch.ones(2))
    print(function.__name__, counter.frame_count, counter.op_count)
print(sorted(set(heard)), file=sys.stderr)
