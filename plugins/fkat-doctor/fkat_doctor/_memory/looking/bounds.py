"""Reads the user's source to tell whether it limits a container's size.

Each rule at the end of this file recognises one way of doing so, and its docstring shows that code.
"""

import ast
import functools
import linecache
import re
from collections.abc import Iterable, Iterator

from fkat_core import Frame

_EVICTS = (
    "pop",
    "popleft",
    "popitem",
    "remove",
    "discard",
    "heappop",
    "heappushpop",
    "heapreplace",
)
_GREATER = (ast.Gt, ast.GtE)
_LESS = (ast.Lt, ast.LtE)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


def is_bounded(name: str, adding: Frame, files: Iterable[str]) -> bool:
    """Whether the user's code limits the size of the variable or attribute `name`.

    `adding` is the line that adds to it, and `files` are those that mention it.
    """
    container = _Container(name, adding)
    for branch in container.tests_before_adding():
        for rule in (_is_a_cache, _asks_for_room, _overwrites_instead):
            if rule(container, branch):
                return True
    if _is_a_ring(container):
        return True
    for file in files:
        for node in container.code_in(file):
            if _evicts(container, node) or _keeps_a_tail(container, node):
                return True
    return False


@functools.lru_cache(maxsize=8)
def _parse(file: str) -> ast.Module:
    # The escapes in its strings are blanked out, as Python would warn of them once more.
    source = re.sub(r"\\.", "__", "".join(linecache.getlines(file)))
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):  # it has been edited since it was imported
        return ast.Module([], [])


def _within(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    for node in nodes:
        yield from ast.walk(node)


def _is_self(node: ast.AST) -> bool:
    return isinstance(node, ast.Name) and node.id == "self"


class _Container:
    """A growing container as it shows in the source, where only its name tells it from others."""

    def __init__(self, name: str, adding: Frame) -> None:
        self.adding = adding
        self._name = name
        statements = _parse(adding.file).body
        self.home = [statement for statement in statements if self.is_added_to_in([statement])]
        """The top-level class, function or statement that adds to the container."""

    def is_added_to_in(self, statements: Iterable[ast.stmt]) -> bool:
        line = self.adding.line
        return any(node.lineno <= line <= (node.end_lineno or 0) for node in statements)

    def tests_before_adding(self) -> list[ast.If]:
        """The `if` statements of the function that adds to the container, up to the line that does so."""
        functions = [node for node in _within(self.home) if isinstance(node, _FUNCTIONS)]
        innermost = [function for function in functions if self.is_added_to_in([function])][-1:]
        tests = (node for node in _within(innermost or self.home) if isinstance(node, ast.If))
        return [test for test in tests if test.lineno <= self.adding.line]

    def code_in(self, file: str) -> Iterator[ast.AST]:
        """The nodes of a file, without the functions and classes that have something of their own by this name."""
        for statement in _parse(file).body:
            is_home = file == self.adding.file and self.is_added_to_in([statement])
            if is_home or not self._has_a_namesake(statement):
                yield from ast.walk(statement)

    def is_named_by(self, node: ast.AST) -> bool:
        """Whether the node names the container. `buffers[key]` counts for `buffers`, as it may be what grows."""
        match node:
            case ast.Name(id=name) | ast.Attribute(attr=name):
                return name == self._name
            case ast.Subscript(value=value):
                return self.is_named_by(value)
        return False

    def is_measured_by(self, node: ast.AST) -> bool:
        """Whether the node takes the length of the container, or of `self`, to which it may belong."""
        for inner in ast.walk(node):
            match inner:
                case ast.Call(func=ast.Name(id="len"), args=[value]):
                    if self.is_named_by(value) or _is_self(value):
                        return True
        return False

    def items_in(
        self,
        nodes: Iterable[ast.AST],
        context: type[ast.expr_context],
    ) -> list[ast.Subscript]:
        """The container's items that the code sets, if `context` is Store, or deletes, if it is Del."""
        subscripts = (node for node in _within(nodes) if isinstance(node, ast.Subscript))
        in_context = (node for node in subscripts if isinstance(node.ctx, context))
        return [node for node in in_context if self.is_named_by(node.value)]

    def gets_a_call(self, nodes: Iterable[ast.AST], names: Iterable[str]) -> bool:
        """Whether the code calls one of `names` on the container, as a method or as in `heapq.heappop(buffer)`."""
        for node in _within(nodes):
            match node:
                case ast.Call(func=ast.Attribute(attr=name, value=owner)) if name in names:
                    if self.is_named_by(owner):
                        return True
                    if "heap" in name and any(self.is_named_by(argument) for argument in node.args):
                        return True
                case ast.Call(func=ast.Name(id=name), args=[first, *_]) if name in names:
                    if self.is_named_by(first):
                        return True
        return False

    def is_replaced_in(self, nodes: Iterable[ast.AST]) -> bool:
        for node in _within(nodes):
            if isinstance(node, ast.Assign):
                for target in node.targets:
                    if not isinstance(target, ast.Subscript) and self.is_named_by(target):
                        return True
        return False

    def _has_a_namesake(self, definition: ast.stmt) -> bool:
        if isinstance(definition, ast.ClassDef):
            is_added_to_by_its_owner = re.search(rf"\bself\.{self._name}\b", self.adding.source)
            return bool(is_added_to_by_its_owner) and self.is_replaced_in([definition])
        if not isinstance(definition, _FUNCTIONS):
            return False
        is_assigned = False
        for node in ast.walk(definition):
            if isinstance(node, ast.Global | ast.arg) and repr(self._name) in ast.dump(node):
                return False  # the function shares it with others
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                is_assigned = is_assigned or node.id == self._name
        return is_assigned


def _comparisons(test: ast.AST) -> Iterator[tuple[ast.expr, ast.expr]]:
    """Each comparison as its larger side and its smaller, and `==` both ways round.

    One with 0 or 1 is left out, as it is about no limit.
    """
    for node in ast.walk(test):
        if isinstance(node, ast.Compare):
            left = node.left
            right = node.comparators[0]
            if _is_zero_or_one(left) or _is_zero_or_one(right):
                continue
            if isinstance(node.ops[0], (*_GREATER, ast.Eq)):
                yield left, right
            if isinstance(node.ops[0], (*_LESS, ast.Eq)):
                yield right, left


def _is_zero_or_one(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant) and node.value in (0, 1)


def _asks_if_full(container: _Container, test: ast.AST) -> bool:
    return any(container.is_measured_by(larger) for larger, _ in _comparisons(test))


def _is_a_cache(container: _Container, branch: ast.If) -> bool:
    """if key in cache: ..."""
    for node in ast.walk(branch.test):
        match node:
            case ast.Compare(ops=[ast.In() | ast.NotIn(), *_], comparators=[searched, *_]):
                if container.is_named_by(searched):
                    return True
    return False


def _asks_for_room(container: _Container, branch: ast.If) -> bool:
    """if len(buffer) < limit: buffer.append(item)"""
    if container.is_added_to_in(branch.body):
        return any(container.is_measured_by(smaller) for _, smaller in _comparisons(branch.test))
    leaves_early = isinstance(branch.body[-1], ast.Return | ast.Continue)
    skips_adding = leaves_early or container.is_added_to_in(branch.orelse)
    return skips_adding and _asks_if_full(container, branch.test)


def _overwrites_instead(container: _Container, branch: ast.If) -> bool:
    """if ...: buffer.append(item), and otherwise buffer[index] = item"""
    for adds, overwrites in ((branch.body, branch.orelse), (branch.orelse, branch.body)):
        if container.gets_a_call(adds, ["append"]) and container.items_in(overwrites, ast.Store):
            return True
    return False


def _is_a_ring(container: _Container) -> bool:
    """buffer[index] = item, at an index that is taken modulo something"""
    wrapping = set()
    for node in _within(container.home):
        match node:
            case ast.Assign(targets=[target], value=value) if _is_modulo(value):
                wrapping.add(ast.unparse(target))
            case ast.AugAssign(target=target) if _is_modulo(node):
                wrapping.add(ast.unparse(target))
    for item in container.items_in(container.home, ast.Store):
        if item.lineno != container.adding.line:
            continue
        if _is_modulo(item.slice) or ast.unparse(item.slice) in wrapping:
            return True
    return False


def _is_modulo(node: ast.AST) -> bool:
    if isinstance(node, ast.BinOp) and isinstance(node.left, ast.Constant):
        return False  # with `%`, that formats a text
    return isinstance(node, ast.BinOp | ast.AugAssign) and isinstance(node.op, ast.Mod)


def _evicts(container: _Container, node: ast.AST) -> bool:
    """if used > limit: buffer.pop(0), or if len(buffer) > limit: buffer.clear()"""
    if not isinstance(node, ast.If | ast.While) or not any(_comparisons(node.test)):
        return False
    branches = [*node.body, *node.orelse]
    removes_some = container.gets_a_call(branches, _EVICTS) or container.items_in(branches, ast.Del)
    if _asks_if_full(container, node.test):
        empties = container.gets_a_call(node.body, ["clear"]) or container.is_replaced_in(node.body)
        return bool(removes_some) or empties
    test = node.test
    compares_sizes = isinstance(test, ast.Compare) and isinstance(test.ops[0], _GREATER + _LESS)
    return bool(removes_some) and compares_sizes


def _keeps_a_tail(container: _Container, node: ast.AST) -> bool:
    """buffer = buffer[-limit:], buffer = sorted(buffer)[:limit], or del buffer[:-limit]"""
    match node:
        case ast.Assign(
            targets=[target],
            value=ast.Subscript(
                value=whole,
                slice=ast.Slice(lower, upper),
            ),
        ):
            keeps_the_first = upper is not None and not _counts_from_the_end(upper)
            if not (keeps_the_first or _counts_from_the_end(lower)):
                return False
            is_cut_from_itself = any(container.is_named_by(part) for part in ast.walk(whole))
            return is_cut_from_itself and container.is_named_by(target)
        case ast.Delete(targets=[ast.Subscript(value=whole, slice=ast.Slice(lower, upper))]):
            is_open_ended = upper is None and lower is not None
            keeps_the_first = is_open_ended and not _counts_from_the_end(lower)
            return (keeps_the_first or _counts_from_the_end(upper)) and container.is_named_by(whole)
    return False


def _counts_from_the_end(index: ast.expr | None) -> bool:
    return isinstance(index, ast.UnaryOp)
