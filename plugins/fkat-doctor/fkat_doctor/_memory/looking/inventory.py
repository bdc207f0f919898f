"""An inventory: the sizes of the containers and tensors that the user's variables lead to.

It is taken on the training thread between two batches, runs none of the job's code, and keeps no reference.
"""

import re
import sys
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise
from typing import Any, NamedTuple

from fkat_core import Run
from fkat_core.toolkit import reraise_if_from_handler
from fkat_doctor._evidence.user_code import is_own, own_frames, own_namespaces
from fkat_doctor._memory.facts import Keeper, Line
from fkat_doctor._memory.looking.figures import (
    bytes_in_figure,
    line_that_opens_figures,
    open_figures,
)
from fkat_doctor._memory.looking.own_code import OwnCode
from fkat_doctor._memory.looking.sizes import LRU_CACHE, NOT_ENTERED, Contents, measure
from fkat_torch.objects import (
    Member,
    Path,
    attributes,
    container_of,
    expression,
    is_a,
    is_plain,
    members,
    reachable,
)
from fkat_torch.variables import globals_of, variables_of

BETWEEN_INVENTORIES = 3
"""The fewest steps or batches from one inventory to the next."""

# What queue, cachetools and TorchRL call a container's limit.
_CAPACITIES = ("maxsize", "_Cache__maxsize", "max_size", "capacity")
_DEEPEST_PATH = 7
_MOST_ATTRIBUTES = 512
_LONGEST_ENTERED = 32  # a longer container is measured by its newest items, and not looked into
_KEEPERS_RECORDED = 16
_FIGURES = ("pyplot",)
_JOINS_TENSORS = re.compile(r"(cat|concat\w*|stack|append)\(")


class Inventory(NamedTuple):
    """What the job's variables held at one step."""

    step: int
    operations: int
    """How many operations autograd has recorded so far."""
    found: dict[Path, Contents]


def take_inventory(run: Run, step: int) -> Inventory:
    found: dict[Path, Contents] = {}
    with_a_capacity: set[Path] = set()
    roots = (((name,), value) for name, value in _roots(run))
    for path, value in reachable(roots, _members):
        try:
            contents = None if is_plain(value) else measure(value, 0, set())
        except Exception as error:  # such as a tensor with no storage
            reraise_if_from_handler(error)
            continue
        if _declares_a_capacity(value):
            with_a_capacity.add(path)
        if contents is None:
            continue
        if path[:-1] in with_a_capacity:
            contents = contents._replace(traits=contents.traits | {"bounded"})
        if contents.length > 1 or "graphs" in contents.traits:
            found.setdefault(path, contents)

    figures = open_figures()
    if figures:
        size = len(figures) * bytes_in_figure(figures[-1])
        found[_FIGURES] = Contents(len(figures), size, 0, frozenset(["figures"]))

    torch = sys.modules.get("torch")
    operations = torch.autograd._get_sequence_nr() if torch else 0
    return Inventory(step, operations, found)


def keepers_among(inventories: Sequence[Inventory], code: OwnCode) -> list[Keeper]:
    """What has grown most from the first inventory to the last, and has not shrunk in between."""
    first = inventories[0]
    last = inventories[-1]
    steps = last.step - first.step
    if steps <= 0:
        return []
    operations_a_step = max(last.operations - first.operations, 1) / steps
    keepers = {}
    for path, now in last.found.items():
        history = [inventory.found.get(path, Contents(0)) for inventory in inventories]
        before = history[0]
        has_a_graph = "tensor" in now.traits and "graphs" in now.traits
        graph_steps = now.length / operations_a_step if has_a_graph else 0.0
        if _keeps_growing([contents.length for contents in history]) or graph_steps > 1:
            keepers[path] = Keeper(
                name=expression(path),
                steps=steps,
                length=now.length,
                added_items=now.length - before.length,
                added_host_bytes=round(now.host_bytes - before.host_bytes),
                added_device_bytes=round(now.device_bytes - before.device_bytes),
                graph_steps=round(graph_steps, 1),
                traits=sorted(now.traits),
            )
    paths = sorted(keepers, key=lambda path: _weight(keepers[path]), reverse=True)
    return [_with_its_line(keepers[path], path, code) for path in paths[:_KEEPERS_RECORDED]]


def variables_of_the_job() -> Iterator[tuple[str, object]]:
    """The variables of the user's calls under way on this thread, and then the globals of the user's modules."""
    frames = list(own_frames(sys._getframe(1)))
    for frame in frames:
        yield from variables_of(frame).items()
    namespaces = [frame.f_globals for frame in frames]
    for namespace in namespaces + own_namespaces():
        yield from globals_of(namespace).items()


def _declares_a_capacity(value: object) -> bool:
    """Whether the value is a library's container with a size limit, such as a Queue with `maxsize`.

    A class of the user's is not taken at its word: `bounds` reads its source instead.
    """
    limits = map(attributes(value).get, _CAPACITIES)
    if not any(type(limit) is int and limit > 0 for limit in limits):
        return False
    module = sys.modules.get(type(value).__module__)
    file = getattr(module, "__file__", None) or "<stdin>"
    return not is_own(file)


def _keeps_growing(lengths: list[int]) -> bool:
    if any(later < earlier for earlier, later in pairwise(lengths)):
        return False
    has_grown_lately = lengths[-1] > lengths[-2]
    return has_grown_lately or lengths[-1] > lengths[0] > 0


def _weight(keeper: Keeper) -> tuple[bool, float, int]:
    added_bytes = keeper.added_host_bytes + keeper.added_device_bytes
    return "graphs" in keeper.traits, added_bytes, keeper.added_items


def _with_its_line(keeper: Keeper, path: Path, code: OwnCode) -> Keeper:
    if "figures" in keeper.traits:
        return keeper._replace(line=line_that_opens_figures(code))
    adding = code.adding_to(path)
    if "tensor" in keeper.traits and not (adding and _JOINS_TENSORS.search(adding.line.source)):
        # It has not grown: it is another batch's tensor, of another size.
        keeper = keeper._replace(added_host_bytes=0, added_device_bytes=0)
    if adding is None:
        return keeper
    traits = sorted({*keeper.traits, "bounded"}) if adding.is_bounded else keeper.traits
    return keeper._replace(line=Line.of(adding.line), traits=traits)


def _roots(run: Run) -> Iterator[tuple[str, object]]:
    """The job's variables, its model and trainer, and the cached methods of its classes."""
    yield from variables_of_the_job()
    for value in (run.bridge.model, run.bridge.trainer):
        yield type(value).__name__, value
    classes = []
    for namespace in own_namespaces():
        classes += [value for value in list(namespace.values()) if is_a(value, type)]
    for owner in classes:
        for name, method in list(vars(owner).items()):
            if type(method) is LRU_CACHE:
                yield name, method


def _members(path: Path, value: Any) -> list[Member]:
    """The members of a value that can be named, and that may hold something."""
    if len(path) >= _DEEPEST_PATH or is_a(value, NOT_ENTERED) or _length(value) > _LONGEST_ENTERED:
        return []
    found = dict(members(value, _MOST_ATTRIBUTES))
    if "_modules" in found and "_parameters" in found:
        # This is a torch.nn.Module, whose buffers and submodules go by their own names.
        del found["_parameters"]
        buffers = found.pop("_buffers", None)
        submodules = found.pop("_modules")
        for table in (buffers, submodules):
            if type(table) is dict:
                found = dict(islice(table.items(), _MOST_ATTRIBUTES)) | found
    return [
        (name, member)
        for name, member in found.items()
        if name not in ("", "[...]") and not is_plain(member) and not _is_empty(member)
    ]


def _length(value: object) -> int:
    """The length of a built-in container, and 0 for anything else."""
    container = container_of(value)
    return 0 if container is None else int(container.__len__(value))


def _is_empty(value: object) -> bool:
    return container_of(value) is not None and not _length(value)
