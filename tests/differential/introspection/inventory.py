"""Lists every function and method in the libraries that are loaded, cheaply and without running any of their code."""

import collections
import sys
import types
import zlib

LIBRARIES = {
    *sys.stdlib_module_names,
    *("torch", "lightning", "pytorch_lightning", "lightning_fabric", "transformers", "accelerate", "safetensors"),
} - {"__main__"}

# Some modules and metaclasses compute their attributes, even `__dict__`.
module_namespace = types.ModuleType.__dict__["__dict__"].__get__
class_namespace = type.__dict__["__dict__"].__get__


def is_a(value, kind):
    """Unlike `isinstance`, it is not fooled by a proxy."""
    return issubclass(type(value), kind)


def namespaces():
    """Each module's and each class's, by the first part of its members' names: `os:` or `torch:Tensor.`."""
    found = {}
    for module_name, module in list(sys.modules.items()):
        if module_name.partition(".")[0] in LIBRARIES and is_a(module, types.ModuleType):
            found[f"{module_name}:"] = dict(module_namespace(module))
    seen = set()
    classes = [object]
    while classes:
        base = classes.pop()
        for subclass in type.__subclasses__(base):
            if id(subclass) not in seen:
                seen.add(id(subclass))
                classes.append(subclass)
                prefix = f"{subclass.__module__}:{subclass.__qualname__}."
                if str(subclass.__module__).partition(".")[0] in LIBRARIES and has_name(subclass, prefix):
                    found[prefix] = dict(class_namespace(subclass))
    return found


def has_name(cls, prefix):
    """A class that was made inside a function cannot be found again by its name."""
    try:
        return stored(prefix.removesuffix(".")) is cls
    except (KeyError, TypeError):
        return False


def stored(name):
    """What a module or class holds under this name, before any descriptor has had its say."""
    module_name, _, path = name.partition(":")
    first, *others = path.split(".")
    value = module_namespace(sys.modules[module_name])[first]
    for part in others:
        value = class_namespace(value)[part]
    return value


def mark(value):
    """The same in two processes, unless one of them has replaced the value."""
    if is_a(value, staticmethod | classmethod):
        return f"{type(value).__name__} {mark(value.__func__)}"
    if type(value) is property:
        return f"property {mark(value.fget)} {mark(value.fset)}"
    if type(value) is types.FunctionType:
        code = value.__code__
        wrapped = mark(vars(value)["__wrapped__"]) if "__wrapped__" in vars(value) else ""
        # A wrapper may borrow the original's file and line, but not its instructions.
        return f"{code.co_filename}:{code.co_firstlineno} {zlib.crc32(code.co_code)} {wrapped}"
    if is_a(value, type):
        return f"class {value.__module__}.{value.__qualname__}"
    return type(value).__name__


def take():
    """For each namespace the marks of its callables, and for each callable with several names those names."""
    marks = {}
    names_by_identity = collections.defaultdict(list)
    for prefix, namespace in namespaces().items():
        marks[prefix] = {}
        for name, value in namespace.items():
            if callable(value) or is_a(value, classmethod | property):
                marks[prefix][str(name)] = mark(value)
                names_by_identity[id(value)].append(f"{prefix}{name}")
    return {"marks": marks, "aliases": [names for names in names_by_identity.values() if len(names) > 1]}


def replaced(plain, observed):
    """The names whose values differ between two inventories, each with its other names in the first."""
    names = set()
    for prefix in plain["marks"].keys() & observed["marks"].keys():
        without = plain["marks"][prefix]
        with_fkat = observed["marks"][prefix]
        # A class may gain a method that it used to inherit. Names that a module gains come from lazy imports.
        comparable = without.keys() | with_fkat.keys() if prefix.endswith(".") else without.keys() & with_fkat.keys()
        names |= {prefix + name for name in comparable if without.get(name) != with_fkat.get(name)}
    aliases = {name: group for group in plain["aliases"] for name in group}
    return {name: sorted(set(aliases.get(name, ())) - {name}) for name in sorted(names)}
