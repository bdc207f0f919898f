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
from typing import Any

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


@attrs.frozen
class _Known:
    module: weakref.ref[torch.nn.Module]
    name: str
    type: str
    lacked: frozenset[str]
    """The attributes that the user's hooks may set, and that it did not have."""


@attrs.define
class _Call:
    of: _Known
    parent: "_Call | None"
    rss_before: int
    first_node: int
    rss_after: int = 0
    end_node: int = 0
    values: dict[str, Any] = attrs.field(factory=dict)
    """What the user's hooks returned."""
    saved_tensor_hooks: Any = None


class ModuleWatch:
    def __init__(self, model: Any, options: Options, after_forward: Callable[[], None], is_asked_for: bool) -> None:
        self.has_measured_all = True
        self._is_asked_for = is_asked_for
        self.problem: str | None = None
        self.met_compiler = False
        self._model = weakref.ref(model) if is_a(model, torch.nn.Module) else None
        self._options = options
        self._after_forward = after_forward
        self._pre_hooks = options.hooks("pre_forward_hooks")
        self._post_hooks = options.hooks("post_forward_hooks")
        self._reset_hooks = options.hooks("reset_hooks")
        self._saved_tensor_hooks = options.hooks("saved_tensor_hooks")
        self._their_attributes = [name for name in options.attributes if name not in MEASURES]
        self._thread = threading.get_ident()
        self._known: dict[int, _Known] = {}
        self._roots: dict[str, weakref.ref[torch.nn.Module]] = {}
        self._strangers: Counter[str] = Counter()
        self._calls: list[_Call] = []
        self._open: _Call | None = None
        self._end_node = 0
        self._saved = _saved.SavedTensors()
        self._undo = contextlib.ExitStack()
        self._handles: list[Any] = []

    def start(self) -> None:
        if self._model and (model := self._model()) is not None:
            self._name_modules(model, "")
        self._undo.enter_context(_compiled.hooks_give_way(self._give_way))
        self._handles.append(register_module_forward_pre_hook(self._before))
        self._handles.append(register_module_forward_hook(self._after, always_call=True))

    def drop_forward_of_next_batch(self) -> None:
        """Without a loader, a batch is seen to end only when the next one's backward pass begins."""
        if (node := self._saved.still_held_from()) is not None:
            roots = (at for at, call in enumerate(self._calls) if not call.parent and call.first_node <= node)
            if (at := max(roots, default=0)) and node < self._calls[at].end_node:
                self._end_node = self._calls[at].first_node
                del self._calls[at:]

    def stop(self) -> tuple[dict[str, dict[str, Any]], int]:
        """Remove every trace. Returns a row for each module that ran, and all the bytes that were saved."""
        self._remove_hooks()
        self._undo.close()
        saved_before = self._saved.running_total()
        try:
            rows = {} if self.met_compiler else self._rows(saved_before)
            for root in [root() for root in self._roots.values()] if self._calls else ():
                for hook in self._reset_hooks if root is not None else ():
                    hook(root, list(self._options.attributes))
        finally:
            for known in self._known.values():
                for name in known.lacked:
                    with contextlib.suppress(AttributeError):
                        delattr(known.module(), name)
        return rows, saved_before(self._end_node or _saved.position()) if rows else 0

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
            self.problem = f"measuring {type(arguments[0]).__name__} failed with {type(error).__name__}: {error}"
            self._close_calls()

    def _enter(self, module: torch.nn.Module, args: Any) -> None:
        if len(self._calls) >= _MAX_CALLS:
            raise OverflowError(f"a batch may have {_MAX_CALLS:,} module calls")
        if not self._is_asked_for and len(self._calls) >= models.MOST_MODULES:
            self.has_measured_all = False
            return
        if not self._is_known(module):
            self._name_modules(module, self._name_for_stranger(module))
        if self._open is None and self._options.saved_tensors:
            self._saved.note_inputs(args)
        call = self._open = _Call(self._known[id(module)], self._open, resident_bytes(), _saved.position())
        self._calls.append(call)
        self._call_theirs(call, self._pre_hooks, module, args)
        # Only the innermost pair of hooks runs, so ours must not cover a checkpoint's or the job's.
        if self._saved_tensor_hooks and not torch._C._autograd._top_saved_tensors_default_hooks(True):
            hooks = _saved.checked_hooks(*self._saved_tensor_hooks)
            hooks.__enter__()
            call.saved_tensor_hooks = hooks

    def _leave(self, module: torch.nn.Module, args: Any, output: Any) -> None:
        if (call := self._open) is None or call.of.module() is not module:
            return
        self._close_call(call)
        if self._options.saved_tensors:
            self._saved.leave_out_weights(module)  # again, as FSDP has put the gathered ones in place
            self._saved.read_graph(output)
        self._call_theirs(call, self._post_hooks, module, args, output)
        if call.parent is None:
            self._after_forward()

    def _close_call(self, call: _Call) -> None:
        self._open, call.rss_after, call.end_node = call.parent, resident_bytes(), _saved.position()
        if call.saved_tensor_hooks:
            call.saved_tensor_hooks.__exit__()

    def _close_calls(self) -> None:
        while self._open:
            self._close_call(self._open)

    def _call_theirs(self, call: _Call, hooks: list[Callable[..., Any]], *arguments: Any) -> None:
        for hook in hooks:
            if isinstance(values := hook(*arguments), Mapping):
                call.values |= {str(name): _plain(value) for name, value in values.items()}

    def _give_way(self) -> None:
        self.met_compiler = True
        self._remove_hooks()

    def _remove_hooks(self) -> None:
        while self._handles:
            self._handles.pop().remove()
        self._close_calls()

    def _name_for_stranger(self, module: torch.nn.Module) -> str:
        """A loss, a wrapper around the model, or the model itself if the run was not told of it."""
        if self._model is None and not self._roots:
            return ""
        kind = type(module).__name__
        self._strangers[kind] += 1
        return f"({kind})" if self._strangers[kind] == 1 else f"({kind} {self._strangers[kind]})"

    def _is_known(self, module: torch.nn.Module) -> bool:
        """A new module may have the id of one that has been freed."""
        return id(module) in self._known and self._known[id(module)].module() is module

    def _name_modules(self, root: torch.nn.Module, prefix: str) -> None:
        self._roots[prefix] = weakref.ref(root)
        modules = models.every_module(root) if self._is_asked_for else models.modules_of(root)
        self.has_measured_all &= self._is_asked_for or not models.is_too_large(root)
        for path, module, _ in modules:
            name = ".".join(filter(None, [prefix, path]))
            if not self._is_known(module):
                lacked = frozenset(name for name in self._their_attributes if not hasattr(module, name))
                self._known[id(module)] = _Known(weakref.ref(module), name or "(root)", type(module).__name__, lacked)
                if self._options.saved_tensors:
                    self._saved.leave_out_weights(module)

    def _rows(self, saved_before: Callable[[int], int]) -> dict[str, dict[str, Any]]:
        rows: dict[str, dict[str, Any]] = {}
        for call in self._calls:
            before, after = saved_before(call.first_node), saved_before(call.end_node)
            row = rows.setdefault(
                call.of.name,
                {"type": call.of.type, "calls": 0}
                | dict.fromkeys(MEASURES, 0)
                | {"rss_pre_forward": call.rss_before, "saved_pre_forward": before}
                | {name: _plain(getattr(call.of.module(), name, None)) for name in self._their_attributes},
            )
            row |= {"rss_post_forward": call.rss_after, "saved_post_forward": after, **call.values}
            row["calls"] += 1
            row["rss_diff"] += call.rss_after - call.rss_before
            row["saved_bytes"] += after - before
            row["own_saved_bytes"] += after - before
            if call.parent:
                rows[call.parent.of.name]["own_saved_bytes"] -= after - before
        chosen = [name for name in self._options.attributes if self._options.saved_tensors or "saved" not in name]
        unwanted = set(MEASURES).difference(chosen)
        return {
            name: {key: value for key, value in row.items() if key not in unwanted and value is not None}
            for name, row in rows.items()
        }


def _plain(value: Any, depth: int = 0) -> Any:
    """As strict JSON can hold it."""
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
