"""Tensors and arrays that are costly to copy or to read in full, or that few operators accept."""

import tempfile

import numpy
import torch

from differential.generated.counting import count, counting

SIDE = 5_600  # a square of floats then has 125 MB, so that even a copy of half shows in the peak
DTYPES = (
    *(torch.bool, torch.uint8, torch.uint16, torch.uint64, torch.int64, torch.float16, torch.bfloat16),
    *(torch.float64, torch.complex64, torch.float8_e4m3fn, torch.float8_e5m2, torch.bits8),
)
ARRAY_METHODS = (
    *("__len__", "__iter__", "__getitem__", "__getattribute__", "__repr__"),
    *("__array__", "__array_finalize__", "__array_function__", "__array_ufunc__"),
)


class Watched(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, arguments=(), options=None):
        # The function behind a property, such as `shape`, is called `__get__`.
        named = function.__self__ if function.__name__ == "__get__" else function
        count(f"Tensor.__torch_function__({getattr(named, '__name__', 'a property')})")
        with torch._C.DisableTorchFunctionSubclass():
            return function(*arguments, **(options or {}))


class Wrapper(torch.Tensor):
    """Has no storage of its own, as with quantised and distributed tensors."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls):
        return torch.Tensor._make_wrapper_subclass(cls, (4, 4))

    @classmethod
    def __torch_dispatch__(cls, operator, types, arguments=(), options=None):
        count(f"Tensor.__torch_dispatch__({operator})")
        arguments = [torch.ones(4, 4) if type(argument) is cls else argument for argument in arguments]
        return operator(*arguments, **(options or {}))


def mapped(rows, columns):
    """Zeros in a file, which take memory only once they are read."""
    with tempfile.NamedTemporaryFile() as file:
        file.truncate(rows * columns * 4)
        return torch.from_file(file.name, shared=True, size=rows * columns).view(rows, columns)


def mapped_array(plan):
    with tempfile.TemporaryFile() as file:
        return numpy.memmap(file, numpy.float32, "w+", shape=(2 * SIDE, SIDE))


def square(dtype=torch.float32):
    return torch.ones(SIDE, SIDE * 4 // dtype.itemsize, dtype=dtype)


def odd_dtype(plan):
    return torch.zeros(4, 16, dtype=torch.uint8).view(plan.random.choice(DTYPES))


def sparse(side):
    return torch.sparse_coo_tensor([[0, 3], [1, 2]], [1.0, 2.0], (side, side), check_invariants=True)


SMALL = {
    "a tensor with __torch_function__": lambda plan: torch.ones(4, 4).as_subclass(Watched),
    "a tensor with __torch_dispatch__": lambda plan: Wrapper(),
    "an ndarray subclass": lambda plan: numpy.ones((4, 4)).view(counting(numpy.ndarray, "ndarray", ARRAY_METHODS)),
    "an array of objects": lambda plan: numpy.array([counting(object, "element", ("__eq__", "__repr__"))(), None]),
    "an array of text": lambda plan: numpy.array(["a", "bc"]),
    "a masked array": lambda plan: numpy.ma.masked_invalid([1.0, numpy.nan]),
    "a tensor of an odd dtype": odd_dtype,
    "an empty tensor": lambda plan: torch.ones(0, 3),
    "a tensor without dimensions": lambda plan: torch.tensor(1.0),
    "a tensor of 40 dimensions": lambda plan: torch.ones([1] * 39 + [2]),
    "a meta tensor": lambda plan: torch.empty(SIDE, SIDE, device="meta"),
    "a sparse CSR tensor": lambda plan: torch.eye(4).to_sparse_csr(),
    "a nested tensor": lambda plan: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]),
    "a jagged tensor": lambda plan: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged),
    "an MKL-DNN tensor": lambda plan: torch.ones(4, 4).to_mkldnn(),
    "a tensor that needs a gradient": lambda plan: torch.ones(4, requires_grad=True) * 2,
    "an uninitialised parameter": lambda plan: torch.nn.UninitializedParameter(),
}
HUGE = {
    "a large tensor": lambda plan: square(plan.random.choice([torch.float32, torch.bfloat16, torch.int64, torch.bool])),
    "an expanded mask": lambda plan: torch.ones(512, 512).tril().expand(plan.random.randint(8, 16), 16, 512, 512),
    "an expanded scalar": lambda plan: torch.ones(()).expand(SIDE, SIDE),
    "a permuted video": lambda plan: (
        square().view(8, 700, 700, 8).permute(plan.random.choice([(0, 3, 1, 2), (3, 2, 1, 0)]))
    ),
    "a slice with gaps": lambda plan: square()[1:, : -plan.random.randint(1, 9)],
    "overlapping windows": lambda plan: torch.ones(40_000).unfold(0, plan.random.randint(1_000, 2_000), 1),
    "a conjugate view": lambda plan: square(torch.complex64).conj(),
    "a negative view": lambda plan: square(torch.complex64).conj().imag,
    "a mapped tensor": lambda plan: mapped(2 * SIDE, SIDE),
    "a mapped tensor, transposed": lambda plan: mapped(2 * SIDE, SIDE).T,
    "a sparse tensor that is huge when dense": lambda plan: sparse(2 * SIDE),
    "a mapped array": mapped_array,
    "a broadcast array": lambda plan: numpy.broadcast_to(numpy.ones(SIDE, numpy.float32), (SIDE, SIDE)),
    "a reversed array": lambda plan: numpy.ones((SIDE, SIDE), numpy.float32)[::-1, ::-1],
}


def backward_from_large_output(plan):
    gradient = torch.ones(()).expand(SIDE, SIDE // 2)
    if plan.chance(0.5):
        plan.describe("backward(gradient) on an output of 63 MB")
        plan.backward = lambda loss: (loss / gradient.numel() + gradient).backward(gradient)
    else:
        plan.describe("backward(gradient) on an expanded output")
        plan.backward = lambda loss: (loss / gradient.numel()).expand_as(gradient).backward(gradient)


def generate(plan):
    names = plan.random.sample(list(HUGE), 3) + plan.random.sample(list(SMALL), 5)
    plan.random.shuffle(names)
    for index, name in enumerate(names):
        plan.describe(f"extra{index} in each batch: {name}")
        plan.extras[f"extra{index}"] = (HUGE | SMALL)[name](plan)
    if plan.bridge == "loop" and plan.chance(0.4):
        backward_from_large_output(plan)
