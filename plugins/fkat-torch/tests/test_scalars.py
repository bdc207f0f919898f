"""Numbers that are still on a device are added up there. Tensors on the host stand in for them."""

import pytest
import torch

from fkat_torch.scalars import add_up

ONE = torch.tensor([1.0], dtype=torch.bfloat16)
TWO = torch.tensor(2)


@pytest.mark.parametrize(
    ("numbers", "divisor", "expected"),
    [([ONE, TWO, 3.0], 4.0, 1.5), ([ONE], TWO, 0.5), ([1.0, 2.0], TWO, 1.5), ([ONE, ONE * 256], 1.0, 257)],
)
def test_tensors_and_floats_add_up_in_full_precision(numbers, divisor, expected):
    assert add_up(numbers, divisor).item() == expected


def test_the_sum_of_one_tensor_outlasts_a_change_to_it():
    loss = torch.tensor(1.0)
    kept = add_up([loss])
    loss.zero_()
    assert kept.item() == 1
