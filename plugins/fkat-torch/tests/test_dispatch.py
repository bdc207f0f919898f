"""Under our dispatch mode every result is the same to the bit."""

import pytest
import torch
from torch import linalg

from fkat_torch.dispatch import Observer

# With any mode on the stack, torch takes another route through these.
SHY = {
    "svdvals": linalg.svdvals,
    "eigvalsh": lambda matrix: linalg.eigvalsh(matrix @ matrix.T),
    "eigvals": lambda matrix: linalg.eigvals(matrix).abs(),
    "spectral norm": lambda matrix: linalg.matrix_norm(matrix, 2),
    "nuclear norm": lambda matrix: matrix.norm("nuc"),
    "cond": linalg.cond,
    "prod": lambda matrix: matrix.prod(0) + 0,
    "cumprod": lambda matrix: matrix.cumprod(0) + 0,
    "slogdet": lambda matrix: linalg.slogdet(matrix)[1] + 0,
}


class Counting(Observer):
    seen = 0

    def observe(self, operator, args, kwargs, run):
        self.seen += 1
        return run()


def results(function, has_gradient):
    matrix = torch.randn(200, 200, generator=torch.Generator().manual_seed(0)).requires_grad_(has_gradient)
    result = function(matrix)
    return [result, *torch.autograd.grad(result.sum(), matrix)] if has_gradient else [result]


@pytest.mark.parametrize("has_gradient", [False, True])
@pytest.mark.parametrize("name", SHY)
def test_an_operator_that_minds_modes_gives_the_same_bits(name, has_gradient):
    expected = results(SHY[name], has_gradient)
    observer = Counting()
    observer.start()
    try:
        observed = results(SHY[name], has_gradient)
    finally:
        assert observer.stop()
    assert observer.seen > 0
    torch.testing.assert_close(observed, expected, rtol=0, atol=0, equal_nan=True)
    assert not torch._C._dispatch_has_kernel_for_dispatch_key("aten::linalg_svdvals", "AutogradCPU")


def test_such_an_operator_works_inside_a_function_transform():
    matrix = torch.diag(torch.tensor([1.0, 2.0]))
    observer = Counting()
    observer.start()
    try:
        _, slopes = torch.func.jvp(linalg.eigvalsh, (matrix,), (matrix,))
    finally:
        observer.stop()
    assert slopes.tolist() == [1, 2]
