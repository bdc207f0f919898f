"""What one stack says: the user's line, and what it was doing there."""

import functools
import os
import re
from collections.abc import Sequence
from itertools import pairwise, takewhile
from typing import NamedTuple

from fkat_core import Frame, user_frame
from fkat_core.toolkit import is_ours
from fkat_doctor._evidence.rollouts import rollout_lines
from fkat_doctor._evidence.source_text import Lines, code_at, is_in_generator
from fkat_doctor._record.places import Doing

_MACHINERY = re.compile(
    r"-packages/(torch|lightning\w*|pytorch_lightning|transformers|accelerate|deepspeed|megatron)/",
)
_PLAIN_OPERATIONS = re.compile(r"/torch/(functional|nn/functional|_tensor|_jit_internal)\.py$")
_SAVES = re.compile(r"_?(save|write)_(checkpoint|ckpt|pretrained)")
_LOADS = ("__getitem__", "__getitems__", "__next__")
_TRAINER_FILES = ("trainer/trainer.py", "transformers/trainer.py")
_COPIES = re.compile(r"_?\w+_to_device|_prepare_inputs?")
_PLUMBING = re.compile(
    r"-packages/(torch|lightning\w*|pytorch_lightning|accelerate|wrapt|pluggy|fkat_\w+)/",
)
# Anything that these files call is fkat's work, and not the job's.
_WORKS_FOR_US = re.compile(r"/fkat_core/(_plugins/|_engine/|_runtime/lifetime)|/fkat_torch/patching")
# These call the job's code, which has no frame of its own if it is written in C. A simulated device stands for torch's.
_CALLS_THE_JOB = re.compile(r"/fkat_core/(_system/unseen_like|_runtime/step_loop)|/fkat_device/_simulation/")
_CALLS_A_COPY = re.compile(r"\.(to|cuda)\(")
_ASKS_FOR_INPUT = re.compile(r"(?<![\w.])input\(")
_COLLECTIVES = re.compile(r"/torch/(distributed/|nn/parallel/)")
_TRAINERS = re.compile(r"/(utils/data/dataloader|trainer/trainer|transformers/trainer)\.py$")
_LOGGERS = re.compile(
    r"/(logging|loggers|logger_connector|progress|tensorboardX?|wandb|mlflow|tqdm|matplotlib)/",
)

# Functions that decide the activity wherever they are in a stack. Each key is the end of their file's path.
_MARKERS: dict[str, tuple[Doing, tuple[str, ...]]] = {
    "torch/serialization.py": ("checkpoint", ("save",)),
    "safetensors/torch.py": ("checkpoint", ("save_file", "save_model")),
    "checkpoint/state_dict_saver.py": ("checkpoint", ("save", "async_save")),
    "accelerate/accelerator.py": ("checkpoint", ("save_state", "save_model")),
    "_dynamo/convert_frame.py": ("compile", ("_compile",)),
    "_inductor/compile_fx.py": ("compile", ("compile_fx", "compile_fx_inner")),
    "generation/utils.py": ("rollout", ("generate",)),
    "fx/traceback.py": ("anomaly", ("format_stack",)),
    "optim/lbfgs.py": ("search", ("step",)),
    "data/dataloader.py": ("worker start", ("__iter__", "_reset", "_shutdown_workers")),
}


class CallSite(NamedTuple):
    """The innermost line of the user's own code in a stack."""

    frame: Frame | None
    doing: Doing
    direct: bool
    """The line does the work itself, and not through the modules, optimizers or trainers that every step runs."""
    loading: bool = False
    """It makes a batch, in a loop without a DataLoader."""
    in_trainer: bool = False
    """The line only calls `fit` or `train`, which says nothing about what to change."""
    logging: bool = False
    stack: tuple[Frame, ...] = ()
    rollout_lines: tuple[Lines, ...] = ()
    in_module: bool = False
    is_outside_torch: bool = False
    """No frame of torch's or a trainer's is on the stack."""
    library: Frame | None = None
    """The innermost line beneath the user's that is in an installed package other than torch."""
    is_ours: bool = False
    """fkat is at work in the midst of the job's own call."""

    # These two read a library's source, which Python then keeps. So they are asked only where the answer matters.

    def awaits_work(self) -> bool:
        """The innermost line calls `wait`, as on an asynchronous collective."""
        return bool(self.stack) and ".wait(" in code_at(self.stack[-1])

    def is_copying(self) -> bool:
        """It moves tensors to a device, outside any module."""
        return not self.in_module and _is_copying(self.stack)


@functools.lru_cache(maxsize=2048)
def call_site_of(stack: tuple[Frame, ...]) -> CallSite:
    """Return the user's line in a stack and what it was doing. It is cached, as a loop repeats the same few stacks."""
    own = user_frame(stack)
    below = _frames_below(own, stack)
    direct = own is not None and not any(_is_machinery(frame.file) for frame in below)
    called_in_c = _called_in_c(own) if own and not below else None
    in_module = any(frame.function == "_call_impl" for frame in stack)
    is_outside_torch = direct and not any(_is_machinery(frame.file) for frame in stack)
    return CallSite(
        _named(own, stack),
        called_in_c or _doing(stack, below),
        direct,
        loading=is_outside_torch and _is_loading(stack),
        in_trainer=any(frame.file.endswith(_TRAINER_FILES) for frame in below),
        logging=any(_is_logging(frame) for frame in below),
        stack=stack,
        rollout_lines=rollout_lines(stack),
        in_module=in_module,
        is_outside_torch=is_outside_torch,
        library=_library_line(below),
        is_ours=_is_our_work(stack),
    )


def _frames_below(own: Frame | None, stack: tuple[Frame, ...]) -> tuple[Frame, ...]:
    """The frames that the user's line has called, or all of them if there is no such line."""
    for index in reversed(range(len(stack))):
        if stack[index] == own:
            return stack[index + 1 :]
    return stack


def _is_our_work(stack: Sequence[Frame]) -> bool:
    for caller, frame in pairwise(stack):
        is_imported = caller.function == "_call_with_frames_removed"
        if _WORKS_FOR_US.search(frame.file) or (is_imported and is_ours(frame)):
            return True
    return bool(stack) and is_ours(stack[-1]) and not _CALLS_THE_JOB.search(stack[-1].file)


def _is_logging(frame: Frame) -> bool:
    return bool(_LOGGERS.search(frame.file)) and frame.function != "__iter__"


def _called_in_c(frame: Frame) -> Doing | None:
    """Return "gc" or "prompt" if the line calls `gc.collect` or `input`, which have no frames of their own."""
    code = code_at(frame)
    if "gc.collect(" in code:
        return "gc"
    return "prompt" if _ASKS_FOR_INPUT.search(code) else None


def _named(frame: Frame | None, stack: Sequence[Frame]) -> Frame | None:
    """Return the frame, with a comprehension or a lambda renamed after the function around it if that is found."""
    if frame is None or not frame.function.startswith("<"):
        return frame
    for other in reversed(stack):
        is_named_function = other.file == frame.file and not other.function.startswith("<")
        if is_named_function and 0 <= frame.line - other.line < 5:
            return frame._replace(function=other.function)
    return frame


def _is_loading(stack: Sequence[Frame]) -> bool:
    """Whether the stack is in a generator, or in one of Python's methods for getting an item."""
    frames = (frame for frame in stack if not frame.function.startswith("<"))
    return any(frame.function in _LOADS or is_in_generator(frame) for frame in frames)


@functools.lru_cache(maxsize=2048)
def _is_copying(stack: tuple[Frame, ...]) -> bool:
    """Whether the stack is in the `to` or `cuda` of a tensor or a batch, or where a trainer moves its batch."""
    if any(frame.function in ("to", "cuda") for frame in stack):
        return True
    if any(_is_machinery(frame.file) and _COPIES.fullmatch(frame.function) for frame in stack):
        return True
    return bool(stack) and _CALLS_A_COPY.search(code_at(stack[-1])) is not None


def _library_line(below: Sequence[Frame]) -> Frame | None:
    """Return the innermost frame in an installed package, other than torch and the rest of `_PLUMBING`.

    What fkat calls is left out, as it is not the job's doing.
    """
    the_jobs = list(takewhile(lambda frame: not _WORKS_FOR_US.search(frame.file), below))
    installed = (frame for frame in reversed(the_jobs) if "-packages/" in frame.file)
    return next((frame for frame in installed if not _PLUMBING.search(frame.file)), None)


def _is_at_a_prompt(stack: Sequence[Frame]) -> bool:
    """Whether the stack is in pdb, or in a notebook's kernel that runs no cell."""
    if any(frame.function == "interaction" and frame.file.endswith("pdb.py") for frame in stack):
        return True
    is_kernel = any(frame.file.endswith("ipykernel/kernelapp.py") for frame in stack)
    runs_a_cell = any(frame.function in ("do_execute", "run_cell") for frame in stack)
    return is_kernel and not runs_a_cell


def _doing(stack: Sequence[Frame], below: Sequence[Frame]) -> Doing:
    if _is_at_a_prompt(stack):
        return "prompt"
    marked = _outermost_marker(stack)
    innermost = next((frame for frame in reversed(below) if _is_machinery(frame.file)), None)
    if innermost and _COLLECTIVES.search(innermost.file) and marked in (None, "checkpoint"):
        is_called = any(frame.file.endswith("distributed_c10d.py") for frame in below)
        return "collective" if is_called else "peers"
    if marked:
        return marked
    functions = {frame.function for frame in below}
    if "_try_get_data" in functions:
        return "workers"
    if functions & {"_engine_run_backward", "backward"}:
        return "backward"
    return "framework" if any(_TRAINERS.search(frame.file) for frame in below) else "work"


def _outermost_marker(stack: Sequence[Frame]) -> Doing | None:
    markers = (_marker(frame.file, frame.function) for frame in stack)
    marked = next(filter(None, markers), None)
    if marked == "checkpoint":
        is_in_dataset = any(frame.file.endswith("data/_utils/fetch.py") for frame in stack)
        if is_in_dataset:
            return None  # a dataset that saves what it has made
    return marked


@functools.lru_cache(maxsize=4096)
def _marker(file: str, function: str) -> Doing | None:
    end_of_path = "/".join(file.split(os.sep)[-2:])
    doing, functions = _MARKERS.get(end_of_path, (None, ()))
    if function in functions:
        return doing
    return "checkpoint" if _is_machinery(file) and _SAVES.fullmatch(function) else None


def _is_machinery(file: str) -> bool:
    """Whether the file is torch's or a trainer's, and not one of torch's thin wrappers of an operation."""
    return bool(_MACHINERY.search(file)) and not _PLAIN_OPERATIONS.search(file)
