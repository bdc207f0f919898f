"""Reading batches and other objects runs none of their code."""

import collections
import dataclasses
import gc
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import data

from fkat_torch.batches import contents
from fkat_torch.loaders import number_of_batches
from fkat_torch.objects import ByIdentity, members, reachable
from fkat_torch.variables import variables_in_scope

TENSOR = torch.ones(2)
HOOKS = ("getattribute", "getattr", "len", "iter", "getitem", "contains", "hash", "eq", "bool", "repr")


def refuse(*_):
    raise SystemExit("the job's code was run")


def booby_trapped(base, *arguments, **attributes):
    """An instance of a subclass whose every special method fails."""
    kind = type("Trapped", (base,), {})
    made = kind(*arguments)
    vars(made).update(attributes)
    for hook in HOOKS:
        setattr(kind, f"__{hook}__", refuse)
    kind.items = kind.values = kind.keys = refuse
    return made


@dataclasses.dataclass(slots=True)
class Slotted:
    x: torch.Tensor


Pair = collections.namedtuple("Pair", ["x", "y"])
BATCHES = {
    'batch["x"]': lambda: booby_trapped(dict, {"x": TENSOR}),
    'batch["x"][0]': lambda: booby_trapped(collections.UserDict, {"x": booby_trapped(list, [TENSOR])}),
    "batch[1]": lambda: booby_trapped(tuple, [None, TENSOR]),
    "batch.inputs.x": lambda: booby_trapped(object, inputs=Slotted(TENSOR)),
    "batch.y": lambda: Pair(None, TENSOR),
    "batch[...]": lambda: {(1, 2): TENSOR},
}


@pytest.mark.parametrize("expression", BATCHES)
def test_a_tensor_is_found_with_its_expression(expression):
    ((found, tensor),) = contents(BATCHES[expression]())
    assert (found, tensor is TENSOR) == (expression, True)


def test_an_array_of_a_subclass_comes_as_a_plain_view():
    array = np.ones(3).view(type("Trapped", (np.ndarray,), {"__getattribute__": refuse}))
    ((_, found),) = contents([array])
    assert (type(found), found.sum()) == (np.ndarray, 3)


def test_a_search_ends_at_its_bound_and_in_a_cycle():
    wide = [[[] for _ in range(100)] for _ in range(100)]
    wide.append(wide)
    roots = [(("wide",), wide)]
    assert len(list(reachable(roots, lambda _, value: members(value, 1000), most=500))) <= 500
    assert len(list(reachable(roots, lambda _, value: members(value, 1000)))) == 1 + 100 + 100 * 100


def test_a_mapping_by_identity_needs_no_hash_and_keeps_no_key():
    key, mapping = booby_trapped(object), ByIdentity()
    mapping.set(key, "value")
    assert mapping.get(key) == "value"
    del key
    assert mapping.items() == []


def test_reading_a_functions_variables_keeps_none_alive():
    def function():
        tensor = torch.ones(1)
        held = weakref.ref(tensor)
        was_found = any(value is held() for _, value in variables_in_scope())
        del tensor
        return was_found, held()

    assert function() == (True, None)


def test_it_leaves_the_result_of_an_earlier_call_of_locals_as_it_was():
    def with_locals(rate):
        settings = locals()
        model = torch.nn.Linear(1, 1)
        list(variables_in_scope())
        return settings, model

    def with_vars(rate):
        settings = vars()
        model = torch.nn.Linear(1, 1)
        list(variables_in_scope())
        return settings, model

    assert with_locals(0.1)[0] == with_vars(0.1)[0] == {"rate": 0.1}


def test_a_module_whose_class_was_made_for_it_is_not_kept_alive():
    module = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(2, 2))
    held = weakref.ref(module)
    assert "training" in dict(members(module, 100))
    del module
    gc.collect()
    assert held() is None


def test_a_metaclass_is_asked_nothing():
    kind = type("Meta", (type,), {"__eq__": refuse, "__hash__": refuse})("Batch", (), {})
    batch = kind()
    batch.x = TENSOR
    assert [expression for expression, _ in contents([batch])] == ["batch[0].x"]


@given(st.integers(1, 50), st.none() | st.integers(1, 9), st.booleans(), st.booleans(), st.integers(0, 3))
def test_a_loaders_length_is_torchs_own(samples, batch_size, shuffle, drop_last, kind):
    rows = torch.ones(samples)
    dataset = [rows, rows.tolist(), data.TensorDataset(rows), data.Subset(rows, range(samples))][kind]
    loader = data.DataLoader(dataset, batch_size, shuffle, drop_last=drop_last and batch_size is not None)
    assert number_of_batches(loader) == number_of_batches(iter(loader)) == len(loader)


def test_a_length_that_the_jobs_code_decides_is_not_asked_for():
    dataset = type("Own", (data.Dataset,), {"__len__": refuse})()
    assert number_of_batches(data.DataLoader(dataset, batch_size=2)) is None


def test_the_length_of_a_loader_that_deals_its_batches_out_to_ranks_is_not_known():
    from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard

    assert number_of_batches(DataLoaderShard(torch.ones(8), batch_size=2)) == 4
    assert number_of_batches(DataLoaderDispatcher(torch.ones(8), batch_size=2)) is None


def test_an_object_whose_table_is_not_made_yet_has_no_members():
    """So it is with plum's functions, which mypyc has compiled and fastai has many of."""
    slotted = type("Slotted", (), {"__slots__": ("table",)})
    compiled = type("Compiled", (slotted,), {"__slots__": (), "__dict__": slotted.table})
    assert members(compiled(), 10) == []
