"""Batches of nested containers, each of which counts what is done with it."""

import collections
import collections.abc
import dataclasses
import itertools
import operator
import types
from collections.abc import Callable

import torch

from differential.generated import tensors
from differential.generated.counting import count, counting

METHODS = (
    *("__len__", "__iter__", "__getitem__", "__contains__", "__reversed__", "keys", "values", "items", "get"),
    *("__getattr__", "__hash__", "__eq__", "__bool__", "__repr__", "__str__", "__dir__", "__sizeof__", "__reduce_ex__"),
)
RARE_METHODS = ("__getattribute__", "__class__")
SHAPES = 4  # of batches in one job, which take turns


class Vivifying(dict):
    """Gains each key or attribute that is asked for."""

    def __missing__(self, key):
        return self.setdefault(key, Vivifying())

    def __getattr__(self, name):
        return self[name]


class KeysAsAttributes(dict):
    """Raises KeyError where `hasattr` expects AttributeError."""

    def __getattr__(self, name):
        return self[name]


class Augmenting(collections.abc.Mapping):
    """Draws from torch's random stream whenever it is read."""

    def __init__(self, values):
        self.held = values

    def __getitem__(self, key):
        torch.rand(1)
        return self.held[key]

    def __iter__(self):
        return iter(self.held)

    def __len__(self):
        return len(self.held)


class Rows(collections.abc.Sequence):
    def __init__(self, values):
        self.held = list(values)

    def __getitem__(self, index):
        return self.held[index]

    def __len__(self):
        return len(self.held)


class Attributes:
    def __init__(self, **values):
        for name, value in values.items():
            setattr(self, name, value)


def with_properties(names):
    """Besides its values, it has the properties by which one might take it for a tensor."""

    def reader(name):
        def read(self):
            count(f"property {name}")
            return self.held.get(name)

        return property(read)

    def hold(self, **values):
        self.held = values

    properties = {name: reader(name) for name in (*names, "shape", "dtype", "device", "data", "batch_size")}
    return type("Properties", (), {"__init__": hold, **properties})


MAPPINGS = {
    "dict": dict,
    "OrderedDict": collections.OrderedDict,
    "UserDict": collections.UserDict,
    "ChainMap": collections.ChainMap,
    "Vivifying": Vivifying,
    "KeysAsAttributes": KeysAsAttributes,
    "Mapping": Augmenting,
}
SEQUENCES = {
    "list": list,
    "tuple": tuple,
    "deque": collections.deque,
    "UserList": collections.UserList,
    "Sequence": Rows,
}
# Each makes a class from the names of its fields.
RECORDS = {
    "namedtuple": lambda names: collections.namedtuple("Fields", names),
    "dataclass": lambda names: dataclasses.make_dataclass("Fields", names),
    "frozen_dataclass": lambda names: dataclasses.make_dataclass("Fields", names, frozen=True, slots=True),
    "slots": lambda names: type("Slots", (), {"__slots__": tuple(names), "__init__": Attributes.__init__}),
    "object": lambda names: Attributes,
    "SimpleNamespace": lambda names: types.SimpleNamespace,
    "properties": with_properties,
}
CONTAINERS = (*MAPPINGS, *SEQUENCES, *RECORDS)


@dataclasses.dataclass
class Shape:
    """How to build one part of a batch from the batch's values, and how to read a value back from it."""

    text: str
    build: Callable
    readers: dict = dataclasses.field(default_factory=dict)


def named_value(name):
    return Shape(name, operator.itemgetter(name), {name: lambda value: value})


def constant(text, value):
    return Shape(text, lambda values: value)


def cycle(plan):
    ring = counting(list, "cycle", METHODS)([torch.ones(2)])
    ring.append({"again": ring})
    return constant("a list that holds itself", ring)


def wide(plan):
    width = plan.random.choice([1_000, 300_000])
    return constant(f"{width} tensors in a list", [torch.ones(2)] * width)


def deep(plan):
    depth = plan.random.choice([50, 5_000])
    nest = torch.ones(2)
    for _ in range(depth):
        nest = [nest]
    return constant(f"lists {depth} deep", nest)


def shared(plan):
    nest = torch.ones(2)
    for _ in range(18):
        nest = (nest, nest)
    return constant("18 pairs, each of which holds the next twice", nest)


def scalar(plan):
    base = plan.random.choice([str, bytes, int, float, frozenset])
    return constant(f"{base.__name__} subclass", counting(base, base.__name__, (*METHODS, "__float__", "__int__"))())


def odd_key(plan):
    key = counting(str, "key", METHODS)("name")
    return constant("a dict whose key is a str subclass", {key: torch.ones(2)})


def iterator(plan):
    endless = counting(itertools.count, "iterator", ("__iter__", "__next__"))()
    return constant("an endless iterator", endless)


def small_tensor(plan):
    name = plan.random.choice(list(tensors.SMALL))
    return constant(name, tensors.SMALL[name](plan))


FILLERS = (cycle, wide, deep, shared, scalar, odd_key, iterator, small_tensor, small_tensor, small_tensor)


def container(plan, children):
    kind = plan.random.choice(CONTAINERS)
    rare = [name for name in RARE_METHODS if plan.chance(0.3)]
    # Plain containers matter too: whoever stops at an odd one never meets what is inside.
    is_plain = plan.chance(0.3)
    if is_plain:
        kind = plan.random.choice(["dict", "list", "tuple"])
    fields = [f"field{index}" for index in range(len(children))]
    base = RECORDS[kind](fields) if kind in RECORDS else (MAPPINGS | SEQUENCES)[kind]
    made = base if is_plain else counting(base, kind, (*METHODS, *rare))

    def build(values):
        parts = {field: child.build(values) for field, child in zip(fields, children, strict=True)}
        if kind in RECORDS:
            return made(**parts)
        return made(parts if kind in MAPPINGS else parts.values())

    def reader(index, read_on):
        if kind in RECORDS:
            return lambda batch: read_on(getattr(batch, fields[index]))
        return lambda batch: read_on(batch[fields[index] if kind in MAPPINGS else index])

    readers = {
        name: reader(index, read_on) for index, child in enumerate(children) for name, read_on in child.readers.items()
    }
    title = f"plain {kind}" if is_plain else "+".join([kind, *rare])
    return Shape(f"{title}({', '.join(child.text for child in children)})", build, readers)


def nest(plan, names):
    """Gathers the named values and some fillers into containers, until one container holds them all."""
    shapes = [named_value(name) for name in names]
    shapes += [filler(plan) for filler in plan.random.choices(FILLERS, k=plan.random.randint(2, 7))]
    while len(shapes) > 1:
        plan.random.shuffle(shapes)
        size = plan.random.randint(1, 4)
        shapes = [container(plan, shapes[:size]), *shapes[size:]]
    return shapes[0]


def generate(plan):
    shapes = [nest(plan, ["x", "labels", *plan.extras]) for _ in range(SHAPES)]
    for number, shape in enumerate(shapes, 1):
        plan.describe(f"batch {number} of every {SHAPES}: {shape.text}")
    turns = itertools.cycle(shapes)
    shape_by_batch = {}

    def pack(values):
        shape = next(turns)
        batch = shape.build(values)
        shape_by_batch[id(batch)] = shape
        return batch

    plan.pack = pack
    plan.read = lambda batch, name: shape_by_batch[id(batch)].readers[name](batch)
