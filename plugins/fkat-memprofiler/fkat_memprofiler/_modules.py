"""Measures around each module's forward, for one batch.

The hooks are torch's global ones. Hooks on the model would be pickled and copied with it, and would turn
off the fast path of nn.TransformerEncoder. Modules are held weakly, so that `del model` frees it at once.
"""

import contextlib
import math
import numbers
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import attrs
import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from fkat_core.toolkit import never_compiled, reraise_if_from_handler
from fkat_memprofiler import _compiled, _saved
from fkat_memprofiler._options import MEASURES, Options
from fkat_memprofiler._snapshots import resident_bytes
from fkat_torch import models
from fkat_torch.backward import in_backward
from fkat_torch.objects import is_a

_MAX_CALLS = 100_000

Rows = dict[str, dict[str, Any]]
"""Each module's figures, by its name."""


class Measured(NamedTuple):
    """The result of watching a batch: a row for each module that ran, and all the bytes that were saved."""

    rows: Rows
    saved_bytes: int


@attrs.frozen
class _NamedModule:
    """A module, and the name and type under which the report shows it."""

    module: weakref.ref[torch.nn.Module]
    name: str
    type: str
    lacked: frozenset[str]
    """The attributes that the user's hooks may set and that the module did not have. They are deleted afterwards."""


@attrs.define
class _Call:
    """One call of a module's forward, with the memory and the autograd position before and after it."""

    callee: _NamedModule
    parent: "_Call | None"
    rss_before: int
    first_node: int
    rss_after: int = 0
    end_node: int = 0
    values: dict[str, Any] = attrs.field(factory=dict)
    """What the user's hooks returned."""
    saved_tensor_hooks: Any = None


class ModuleWatch:
    """Measures each call of a module in one batch, between `start` and `stop`."""

    def __init__(
        self,
        model: Any,
        options: Options,
        after_forward: Callable[[], None],
        is_asked_for: bool,
    ) -> None:
        self.has_measured_all = True
        self.problem: str | None = None
        self.met_compiler = False
        self._is_asked_for = is_asked_for
        self._model = weakref.ref(model) if is_a(model, torch.nn.Module) else None
        self._options = options
        self._after_forward = after_forward
        self._pre_hooks = options.hooks("pre_forward_hooks")
        self._post_hooks = options.hooks("post_forward_hooks")
        self._reset_hooks = options.hooks("reset_hooks")
        self._saved_tensor_hooks = options.hooks("saved_tensor_hooks")
        self._users_attributes = [name for name in options.attributes if name not in MEASURES]
        self._thread = threading.get_ident()
        self._known: dict[int, _NamedModule] = {}
        self._roots: dict[str, weakref.ref[torch.nn.Module]] = {}
        self._outsiders: Counter[str] = Counter()
        self._calls: list[_Call] = []
        self._open: _Call | None = None
        self._end_node = 0
        self._saved = _saved.SavedTensors()
        self._undo = contextlib.ExitStack()
        self._handles: list[Any] = []

    def start(self) -> None:
        model = self._model() if self._model else None
        if model is not None:
            self._name_modules(model, "")
        self._undo.enter_context(_compiled.hooks_give_way(self._give_way))
        self._handles.append(register_module_forward_pre_hook(self._before))
        self._handles.append(register_module_forward_hook(self._after, always_call=True))

    def drop_forward_of_next_batch(self) -> None:
        """Drop the module calls that belong to the next batch's forward pass.

        Without a loader, a batch is seen to end only when the next one's backward pass begins.
        """
        node = self._saved.still_held_from()
        if node is None:
            return
        last_root = 0  # the index of the last outermost call that began before that node
        for index, call in enumerate(self._calls):
            if not call.parent and call.first_node <= node:
                last_root = index
        if last_root and node < self._calls[last_root].end_node:
            self._end_node = self._calls[last_root].first_node
            del self._calls[last_root:]

    def stop(self) -> Measured:
        """Remove the hooks and the attributes that they have set, and return what was measured."""
        self._remove_hooks()
        self._undo.close()
        saved_before = self._saved.running_total()
        try:
            rows = {} if self.met_compiler else self._rows(saved_before)
            if self._calls:
                self._call_reset_hooks()
        finally:
            self._remove_users_attributes()
        saved_bytes = saved_before(self._end_node or _saved.position()) if rows else 0
        return Measured(rows, saved_bytes)

    @never_compiled
    def _before(self, module: torch.nn.Module, args: Any) -> None:
        self._guarded(self._enter, module, args)

    @never_compiled
    def _after(self, module: torch.nn.Module, args: Any, output: Any) -> None:
        self._guarded(self._leave, module, args, output)

    def _guarded(self, function: Callable[..., None], *arguments: Any) -> None:
        if torch.compiler.is_compiling() or self.problem or threading.get_ident() != self._thread:
            return
        try:
            is_recomputation = in_backward()
            if not (is_recomputation or _compiled.is_tracing()):
                function(*arguments)
        except Exception as error:  # we are inside the job's forward
            reraise_if_from_handler(error)
            module_type = type(arguments[0]).__name__
            self.problem = f"measuring {module_type} failed with {type(error).__name__}: {error}"
            self._close_calls()

    def _enter(self, module: torch.nn.Module, args: Any) -> None:
        if len(self._calls) >= _MAX_CALLS:
            raise OverflowError(f"a batch may have {_MAX_CALLS:,} module calls")
        if not self._is_asked_for and len(self._calls) >= models.MOST_MODULES:
            self.has_measured_all = False
            return
        if not self._is_known(module):
            self._name_modules(module, self._name_for_outsider(module))
        if self._open is None and self._options.saved_tensors:
            self._saved.note_inputs(args)
        call = _Call(self._known[id(module)], self._open, resident_bytes(), _saved.position())
        self._open = call
        self._calls.append(call)
        self._call_users_hooks(call, self._pre_hooks, module, args)
        # Only the innermost pair of hooks runs, so ours must not cover a checkpoint's or the job's.
        if self._saved_tensor_hooks and not _saved.has_hooks():
            hooks = _saved.checked_hooks(*self._saved_tensor_hooks)
            hooks.__enter__()
            call.saved_tensor_hooks = hooks

    def _leave(self, module: torch.nn.Module, args: Any, output: Any) -> None:
        call = self._open
        if call is None or call.callee.module() is not module:
            return
        self._close_call(call)
        if self._options.saved_tensors:
            self._saved.leave_out_weights(module)  # again, as FSDP has put the gathered ones in place
            self._saved.read_graph(output)
        self._call_users_hooks(call, self._post_hooks, module, args, output)
        if call.parent is None:
            self._after_forward()

    def _close_call(self, call: _Call) -> None:
        call.rss_after = resident_bytes()
        call.end_node = _saved.position()
        self._open = call.parent
        if call.saved_tensor_hooks:
            call.saved_tensor_hooks.__exit__()

    def _close_calls(self) -> None:
        while self._open:
            self._close_call(self._open)

    def _call_users_hooks(self, call: _Call, hooks: list[Any], *arguments: Any) -> None:
        for hook in hooks:
            values = hook(*arguments)
            if isinstance(values, Mapping):
                call.values |= {str(name): _plain(value) for name, value in values.items()}

    def _call_reset_hooks(self) -> None:
        roots = [reference() for reference in self._roots.values()]
        for root in roots:
            if root is not None:
                for hook in self._reset_hooks:
                    hook(root, list(self._options.attributes))

    def _remove_users_attributes(self) -> None:
        for known in self._known.values():
            for name in known.lacked:
                with contextlib.suppress(AttributeError):
                    delattr(known.module(), name)

    def _give_way(self) -> None:
        self.met_compiler = True
        self._remove_hooks()

    def _remove_hooks(self) -> None:
        while self._handles:
            self._handles.pop().remove()
        self._close_calls()

    def _name_for_outsider(self, module: torch.nn.Module) -> str:
        """Name a loss, a wrapper around the model, or the model itself if the run was not told of it."""
        if self._model is None and not self._roots:
            return ""
        kind = type(module).__name__
        self._outsiders[kind] += 1
        number = self._outsiders[kind]
        return f"({kind})" if number == 1 else f"({kind} {number})"

    def _is_known(self, module: torch.nn.Module) -> bool:
        """Whether the module has been named. Its id alone does not tell, as a freed module's may be used again."""
        return id(module) in self._known and self._known[id(module)].module() is module

    def _name_modules(self, root: torch.nn.Module, prefix: str) -> None:
        self._roots[prefix] = weakref.ref(root)
        modules = models.every_module(root) if self._is_asked_for else models.modules_of(root)
        if not self._is_asked_for and models.is_too_large(root):
            self.has_measured_all = False
        for path, module, _ in modules:
            if not self._is_known(module):
                name = ".".join(part for part in (prefix, path) if part)
                self._name_module(module, name or "(root)")

    def _name_module(self, module: torch.nn.Module, name: str) -> None:
        lacked = frozenset(key for key in self._users_attributes if not hasattr(module, key))
        reference = weakref.ref(module)
        self._known[id(module)] = _NamedModule(reference, name, type(module).__name__, lacked)
        if self._options.saved_tensors:
            self._saved.leave_out_weights(module)

    def _rows(self, saved_before: Callable[[int], int]) -> Rows:
        rows: Rows = {}
        for call in self._calls:
            before = saved_before(call.first_node)
            after = saved_before(call.end_node)
            if call.callee.name not in rows:
                rows[call.callee.name] = self._new_row(call, before)
            row = rows[call.callee.name]
            row["rss_post_forward"] = call.rss_after
            row["saved_post_forward"] = after
            row.update(call.values)
            row["calls"] += 1
            row["rss_diff"] += call.rss_after - call.rss_before
            row["saved_bytes"] += after - before
            row["own_saved_bytes"] += after - before
            if call.parent:
                rows[call.parent.callee.name]["own_saved_bytes"] -= after - before
        unwanted = self._unwanted_measures()
        return {name: _without(row, unwanted) for name, row in rows.items()}

    def _new_row(self, first_call: _Call, saved_bytes_before: int) -> dict[str, Any]:
        row: dict[str, Any] = {"type": first_call.callee.type, "calls": 0}
        row |= dict.fromkeys(MEASURES, 0)
        row["rss_pre_forward"] = first_call.rss_before
        row["saved_pre_forward"] = saved_bytes_before
        for name in self._users_attributes:
            row[name] = _plain(getattr(first_call.callee.module(), name, None))
        return row

    def _unwanted_measures(self) -> set[str]:
        unwanted = set(MEASURES).difference(self._options.attributes)
        if not self._options.saved_tensors:
            unwanted.update(name for name in MEASURES if "saved" in name)
        return unwanted


def _without(row: dict[str, Any], unwanted: set[str]) -> dict[str, Any]:
    return {key: value for key, value in row.items() if key not in unwanted and value is not None}


def _plain(value: Any, depth: int = 0) -> Any:
    """A value in a form that strict JSON can hold."""
    if getattr(value, "shape", None) == ():
        value = value.item()
    if value is None or isinstance(value, bool | str | int):
        return value
    if isinstance(value, numbers.Real):
        return float(value) if math.isfinite(value) else str(value)
    if isinstance(value, list | tuple) and depth < 4:
        return [_plain(item, depth + 1) for item in value]
    if isinstance(value, Mapping) and depth < 4:
        return {str(name): _plain(item, depth + 1) for name, item in value.items()}
    return repr(value)[:200]
