"""Walking a model gives what torch's own methods would, without calling them."""

from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fkat_core import Budget
from fkat_torch import models

TREES = st.recursive(
    st.builds(nn.Linear, st.just(1), st.just(1)),
    lambda children: st.lists(children, max_size=4).map(nn.ModuleList),
    max_leaves=30,
)


@given(TREES)
def test_modules_and_weights_come_as_torch_has_them(model):
    modules = models.modules_of(model)
    assert [(name, module) for name, module, _ in modules] == list(model.named_modules())
    assert [weight.name for weight in models.weights_of(modules)] == [name for name, _ in model.named_parameters()]


@given(TREES, TREES)
def test_of_a_larger_model_the_two_ends_come_in_order_and_with_their_parents(first, last):
    model = nn.ModuleList([first, nn.ModuleList(nn.Identity() for _ in range(models.MOST_MODULES)), last, nn.PReLU()])
    names = [name for name, _ in model.named_modules()]
    modules = models.modules_of(model)
    taken = [submodule.name for submodule in modules]
    assert taken == list(filter(set(taken).__contains__, names))
    assert len(taken) <= models.MOST_MODULES
    assert (taken[:100], taken[-100:]) == (names[:100], names[-100:])
    assert {id(submodule.parent) for submodule in modules[1:]} <= {id(submodule.module) for submodule in modules}


@pytest.mark.parametrize("frozen_layers", [Budget.tensors // 2, 2 * Budget.tensors])
def test_what_is_trained_is_seen_between_large_frozen_parts(frozen_layers):
    def tower():
        return nn.ModuleList(nn.Linear(1, 1) for _ in range(frozen_layers)).requires_grad_(False)

    model = nn.ModuleList([tower(), nn.Sequential(nn.Linear(1, 1)), tower()])
    assert list(map(id, models.parameters_of(model))) == list(map(id, model[1].parameters()))


def test_a_look_at_very_many_parameters_has_the_first_and_the_last():
    model = nn.ModuleList(nn.Linear(1, 1) for _ in range(3 * Budget.tensors))
    seen = models.parameters_of(model)
    assert len(seen) <= Budget.tensors
    assert (seen[0] is model[0].weight, seen[-1] is model[-1].bias, models.is_too_large(model)) == (True, True, True)


def test_an_optimizer_that_wraps_another_has_its_groups():
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, inner):
            self.inner = inner

        @property
        def param_groups(self):
            raise SystemExit("the job's code was run")

    inner = torch.optim.SGD(nn.Linear(1, 1).parameters(), lr=0.1)
    assert models.param_groups(Wrapper(inner)) is inner.param_groups


def test_the_search_for_an_accelerator_ends_at_the_first_weight_that_is_on_one():
    model = nn.Sequential(*(nn.Linear(1, 1) for _ in range(100)))
    with (
        mock.patch.object(models, "field", return_value=torch.device("cuda", 1)),
        mock.patch.object(models, "own_weights", wraps=models.own_weights) as own_weights,
    ):
        assert models.accelerator_of(model) == torch.device("cuda", 1)
    assert own_weights.call_count == 2  # the container, and its first layer
