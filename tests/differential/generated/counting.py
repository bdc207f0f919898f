"""Classes that count each use of their methods, which is how a job notices that someone else ran its code."""

import collections
import functools
import sys

accesses = collections.Counter()
culprits = collections.defaultdict(collections.Counter)  # the lines of fkat behind each access, to explain a failure


def count(access):
    accesses[access] += 1
    frame = sys._getframe()
    while frame is not None:
        module = frame.f_globals.get("__name__") or ""
        if module in ("differential.generated.plan", "differential.generated.trainers"):  # the job's own use
            return
        if module.startswith("fkat_"):
            culprits[access][f"{module}:{frame.f_lineno}"] += 1
            return
        frame = frame.f_back


def no_such_attribute(self, name):
    raise AttributeError(name)


# What stands in for a method that the base class lacks.
FALLBACKS = {"__getattr__": no_such_attribute, "__bool__": lambda self: True, "__len__": lambda self: 1}


def counted(label, name, method):
    @functools.wraps(method)
    def counting_method(self, *arguments, **options):
        detail = f"({arguments[0]})" if name in ("__getattr__", "__getattribute__") else ""
        count(f"{label}.{name}{detail}")
        return method(self, *arguments, **options)

    return counting_method


def counting(base, label, names, hashable=True):
    """A subclass that counts the uses of the methods and properties with these names, if it has them."""
    namespace = {"__slots__": (), "__module__": __name__, "__hash__": base.__hash__}
    for name in names:
        inherited = getattr(base, name, FALLBACKS.get(name))
        if name == "__class__":
            namespace[name] = property(counted(label, name, lambda self: type(self)))
        elif isinstance(inherited, property):
            namespace[name] = inherited.getter(counted(label, name, inherited.fget))
        elif inherited is not None:
            namespace[name] = counted(label, name, inherited)
    if not hashable:
        namespace["__hash__"] = None
    return type(base)(label, (base,), namespace)
