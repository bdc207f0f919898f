"""A generator's number changes when it draws, and only then."""

import numpy
import pytest

from fkat_torch.fingerprints import random_states


@pytest.fixture
def restored_generator():
    earlier = numpy.random.get_bit_generator()
    yield
    numpy.random.set_bit_generator(earlier)


@pytest.mark.usefixtures("restored_generator")
@pytest.mark.parametrize("kind", [numpy.random.MT19937, numpy.random.PCG64, numpy.random.Philox])
def test_each_draw_from_numpy_gives_a_new_number_and_a_seed_the_same_ones(kind):
    def numbers():
        numpy.random.set_bit_generator(kind(7))
        found = []
        for _ in range(700):
            found.append(random_states()["NumPy"])
            numpy.random.random()
        return found

    first = numbers()
    assert len(set(first)) == len(first)
    assert numbers() == first
