"""A look at a tensor touches a bounded number of bytes, and copies nothing."""

import itertools
import mmap

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fkat_torch.scalars import Scalars
from fkat_torch.tensors import bounded, local, spread, unobserved

STORAGE = torch.arange(400_000, dtype=torch.float32)


@st.composite
def views(draw):
    """Each element's value is its place in the storage."""
    sizes = draw(st.lists(st.integers(1, 12), min_size=1, max_size=4))
    strides = [draw(st.sampled_from([0, 1, 2, 12, 144, 1500, 8000])) for _ in sizes]
    return STORAGE.as_strided(sizes, strides, draw(st.integers(0, 100)))


@given(views(), st.integers(4, 100_000))
def test_a_bounded_view_is_part_of_the_tensor_and_within_its_bytes(tensor, most_bytes):
    part = bounded(tensor, most_bytes)
    places = set(part.flatten().tolist())
    pages = {place * 4 // mmap.PAGESIZE for place in places}
    assert (part.dim(), part.data_ptr()) == (tensor.dim(), tensor.data_ptr())
    assert places <= set(tensor.flatten().tolist())
    assert 0 < part.nbytes <= most_bytes
    assert len(pages) <= most_bytes // mmap.PAGESIZE + 2


@given(views(), st.integers(1, 100))
def test_a_spread_view_has_only_the_tensors_own_elements(tensor, count):
    part = spread(tensor, count)
    assert (part.dim(), 0 < part.numel() <= count) == (1, True)
    assert set(part.tolist()) <= set(tensor.flatten().tolist())


@pytest.mark.parametrize("total", [100, 150, 199, 200, 1024, 2310])
def test_a_spread_view_reaches_the_end(total):
    assert spread(torch.arange(total), 100)[-1] > 0.95 * total


def test_an_expanded_tensor_loses_nothing():
    mask = torch.ones(64, 64).tril()
    assert torch.equal(bounded(mask.expand(1000, 1000, 64, 64), mask.nbytes)[0, 0], mask)


class Watchful(torch.Tensor):
    @classmethod
    def __torch_function__(cls, *_, **__):
        raise SystemExit("the job's code was run")

    def numel(self):
        raise SystemExit("the job's code was run")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_every_layout_gives_its_numbers_or_nothing():
    ones = torch.ones(2, 2)
    readable = [ones.as_subclass(Watchful), ones.to_sparse(), ones.to_sparse_csr(), torch.ones(2, dtype=torch.cfloat)]
    nested = torch.nested.nested_tensor([ones, ones])
    unreadable = [ones.to("meta"), torch.ones(0), nested, torch.nn.UninitializedParameter(), "text", None]
    with unobserved():
        assert [local(tensor).numel() for tensor in readable] == [4] * 4
        assert [local(value) for value in unreadable] == list(itertools.repeat(None, 6))


def test_the_mean_of_a_huge_view_is_read_from_a_sample():
    huge = torch.tensor(3.0).expand(10**6, 10**6)
    assert Scalars(pytest.fail).read(huge, 1, "loss") == 3
