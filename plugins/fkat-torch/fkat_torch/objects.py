"""Reading any Python object without running its code, such as `__getattr__`, `__len__`, `__hash__` or a property."""

import contextlib
import functools
import gc
import json
import types
import weakref
from collections import UserDict, UserList, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, Generic, NamedTuple, TypeVar

from fkat_core import Budget

Value = TypeVar("Value")
Path = tuple[str, ...]
"""How a value is reached: a variable's name, then attributes' names and subscripts, as in `("batch", '["x"]')`."""
Member = tuple[str, Any]

_CONTAINERS = (dict, list, tuple, deque, set, frozenset)
# By id, as hashing or comparing a class would call its metaclass.
_PLAIN = frozenset(map(id, [int, float, complex, bool, str, bytes, bytearray, type(None)]))
# These lead to the whole interpreter.
_DEAD_ENDS = (
    type,
    types.ModuleType,
    types.FrameType,
    types.TracebackType,
    types.CodeType,
    BaseException,
)
_DESCRIPTORS = (types.GetSetDescriptorType, types.MemberDescriptorType)
_NOTHING: Mapping[str, Any] = types.MappingProxyType({})


def is_a(value: object, kind: Any) -> bool:
    """Like `isinstance`, but it does not ask the value for its `__class__`, which could run the job's code."""
    return issubclass(type(value), kind)


def is_plain(value: object) -> bool:
    """Whether it is one of Python's own numbers or texts, or None."""
    return id(type(value)) in _PLAIN


def attributes(value: object) -> Mapping[str, Any]:
    """What the object itself stores, in its `__dict__` and its slots. Do not change the result."""
    kind = type(value)
    storage = _storage_of(kind)
    found = _NOTHING
    if storage.table is not None:
        try:
            found = vars(kind.__mro__[storage.table])["__dict__"].__get__(value)
        except AttributeError:  # a class that mypyc has compiled makes the table only at first need
            found = _NOTHING
    if type(found) is not dict and is_a(found, dict):  # as after `self.__dict__ = self`
        found = dict(dict.items(found))  # type: ignore[arg-type]
    if not storage.slots:
        return found
    with_slots = dict(found)
    for base, name in storage.slots:
        with contextlib.suppress(AttributeError):  # it is empty
            with_slots[name] = vars(kind.__mro__[base])[name].__get__(value)
    return with_slots


def container_of(value: object) -> Any:
    """The built-in container that it is or derives from, or None. That class's methods are safe to call on it."""
    return _storage_of(type(value)).container


def unwrapped(value: Any) -> Any:
    """The dict or list inside a `UserDict` or `UserList`, and any other value as it is."""
    return attributes(value).get("data") if _storage_of(type(value)).wraps_its_data else value


def members(value: Any, most: int) -> list[Member]:
    """Up to `most` values that an object holds directly, each with its attribute's name or its subscript."""
    value = unwrapped(value)
    kind = type(value)
    if id(kind) in _PLAIN or issubclass(kind, _DEAD_ENDS):
        return []
    if kind is types.FunctionType:
        return list(zip(value.__code__.co_freevars, value.__closure__ or (), strict=True))
    storage = _storage_of(kind)
    if storage.container is not None and storage.container.__len__(value):
        return _items(value, storage, most)
    if storage.table is not None or storage.slots:
        first = list(islice(attributes(value).items(), most))
        return [(name, member) for name, member in first if type(name) is str]
    return [("", member) for member in gc.get_referents(value)[:most]]


def reachable(
    roots: Iterable[tuple[Path, Any]],
    members_of: Callable[[Path, Any], Iterable[Member]],
    most: int = Budget.objects,
) -> Iterator[tuple[Path, Any]]:
    """The roots and what they lead to, nearest first and each object once, up to `most` values.

    `members_of` says where to go on from a value. It calls `members`, or returns nothing for a dead end.
    """
    queue = deque(islice(roots, most))
    room = most - len(queue)
    seen: dict[int, object] = {}
    while queue:
        path, value = queue.popleft()
        if id(type(value)) in _PLAIN:
            yield path, value
        elif id(value) not in seen:
            seen[id(value)] = value
            yield path, value
            if not room:
                continue
            for step, member in islice(members_of(path, value), room):
                path_of_member = (*path, step) if step else path
                queue.append((path_of_member, member))
                room -= 1


def expression(path: Path) -> str:
    """A path as a Python expression, such as `batch["inputs"].mask`."""
    return path[0] + "".join(step if step.startswith("[") else f".{step}" for step in path[1:])


class ByIdentity(Generic[Value]):
    """A mapping that keeps its keys weakly and in order, and uses neither their `__hash__` nor their `__eq__`."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Any], Value]] = {}

    def set(self, key: object, value: Value) -> Value:
        """Store the value, and return it."""
        forget = functools.partial(self._entries.pop, id(key))
        self._entries[id(key)] = weakref.ref(key, forget), value
        return value

    def get(self, key: object) -> Value | None:
        """None if the key has no value."""
        entry = self._entries.get(id(key))
        return None if entry is None else entry[1]

    def items(self) -> list[tuple[Any, Value]]:
        """The keys that are still alive, with their values."""
        entries = [(reference(), value) for reference, value in self._entries.copy().values()]
        return [(key, value) for key, value in entries if key is not None]


class _Storage(NamedTuple):
    """Where the instances of a class keep things.

    A base is given by its place in the MRO. Holding it would keep it alive, and with it a module that it was made for.
    """

    table: int | None
    slots: tuple[tuple[int, str], ...]
    container: Any
    fields: tuple[str, ...]
    wraps_its_data: bool


_storages: ByIdentity[_Storage] = ByIdentity()


def _storage_of(kind: type) -> _Storage:
    return _storages.get(kind) or _storages.set(kind, _find_storage(kind))


def _find_storage(kind: type) -> _Storage:
    """Work out where a class's instances keep things. Only Python's own descriptors count: others run job code."""
    namespaces = [vars(base) for base in kind.__mro__]
    bases = set(map(id, kind.__mro__))
    table = None
    slots = []
    for base, names in enumerate(namespaces):
        if table is None and is_a(names.get("__dict__"), _DESCRIPTORS):
            table = base
        if "__slots__" in names:
            for name, member in names.items():
                if type(member) is types.MemberDescriptorType:
                    slots.append((base, name))
    fields = next((names["_fields"] for names in namespaces if "_fields" in names), ())
    return _Storage(
        table=table,
        slots=tuple(slots),
        container=next((container for container in _CONTAINERS if id(container) in bases), None),
        fields=fields if type(fields) is tuple else (),
        wraps_its_data=id(UserDict) in bases or id(UserList) in bases,
    )


def _items(value: Any, storage: _Storage, most: int) -> list[Member]:
    """A container's first items, fetched in one call into C, during which no other thread can change it."""
    if storage.container is dict:
        return [(_subscript(key), item) for key, item in list(islice(dict.items(value), most))]
    items = list(islice(storage.container.__iter__(value), most))
    if storage.fields:
        return list(zip(storage.fields, items, strict=False))
    return [(f"[{index}]", item) for index, item in enumerate(items)]


def _subscript(key: object) -> str:
    if type(key) is str:
        return f"[{json.dumps(key[:100], ensure_ascii=False)}]"
    return f"[{key}]" if type(key) is int else "[...]"
