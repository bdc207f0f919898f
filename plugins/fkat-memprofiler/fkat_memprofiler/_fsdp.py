"""FSDP2's memory by module, from torch's own tracker, adapted so that it cannot fail the job and can be stopped."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed._tools.fsdp2_mem_tracker import FSDPMemTracker, _FSDPRefType
from torch.distributed.fsdp import FSDPModule
from torch.nn.modules.module import register_module_forward_pre_hook

_HOOK_TABLES = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)

lingering: list["_Tracker"] = []
"""Trackers that have stopped, and cannot leave the mode stack before the job leaves inference mode."""


class _Tracker(FSDPMemTracker):
    """torch's tracker, which here can be switched off and does not raise at ordinary training loops."""

    is_tracking = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or compiled code that runs under this mode stays eager for good

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.is_tracking:
            return super().__torch_dispatch__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        return func(*args, **(kwargs or {}))

    def _update_and_maybe_create_winfos(
        self,
        t: Any,
        reftype: Any,
        update_existing: bool = False,
    ) -> Any:
        # With `update_existing`, torch would raise for a gradient that is older than the tracker.
        return super()._update_and_maybe_create_winfos(t, reftype)

    def allow_another_forward(self, *_: object) -> None:
        """Give each module a parent. torch's tracker takes one without for the root, and raises if it runs twice."""
        self._mod_tracker.parents.add("fkat")


class _Handles(NamedTuple):
    """The handles of the two hooks that FSDP has on a module, and the state that keeps them."""

    state: Any
    pre_forward: Any
    post_forward: Any


def find_root(model: Any, path: str) -> Any:
    """The FSDP2 module at `path`, or the outermost. Raises LookupError, with the reason, if none can be tracked."""
    if not isinstance(model, torch.nn.Module):
        raise LookupError("the run has no model: write Run(model=...)")
    sharded = _sharded_modules(model)
    if not sharded:
        raise LookupError("no module has been given to fully_shard")
    if path and path not in sharded:
        examples = ", ".join(repr(name) for name in list(sharded)[:5])
        raise LookupError(f'fsdp_root="{path}" is not an FSDP2 module, unlike {examples}')
    if any(len(module._get_fsdp_state()._modules) > 1 for module in sharded.values()):
        raise LookupError("torch's tracker cannot follow modules that were sharded together as a list")
    return sharded[path] if path else next(iter(sharded.values()))


@contextlib.contextmanager
def track(
    root: Any,
    optimizers: Sequence[Any],
    depth: int,
    keep: Callable[[dict[str, Any]], object],
) -> Iterator[None]:
    # The tracker gets no optimizer, or it would count all of a step that runs as a closure as the optimizer's state.
    tracker = _Tracker(root)
    was_in_inference_mode = torch.is_inference_mode_enabled()
    for optimizer in optimizers:
        tracker._track_optimizer_states(_FSDPRefType.OPT, optimizer)
    with _hooks_restored(root), register_module_forward_pre_hook(tracker.allow_another_forward):
        tracker.__enter__()
        try:
            yield
        finally:
            tracker.is_tracking = False
            tracker.__exit__(None, None, None)
            if torch.is_inference_mode_enabled() and not was_in_inference_mode:
                # On leaving inference mode torch restores its dispatch keys, which then expect a mode.
                torch._C._push_on_torch_dispatch_stack(tracker)
                lingering.append(tracker)
    if tracker.memory_tracking:
        keep(_report(tracker, root, depth))


def remove_lingering() -> None:
    while lingering and not torch.is_inference_mode_enabled():
        if torch.utils._python_dispatch._get_current_dispatch_mode() not in lingering:
            return
        lingering.remove(torch._C._pop_torch_dispatch_stack(None))


def _sharded_modules(model: Any) -> dict[str, Any]:
    modules = model.named_modules()
    return {path: module for path, module in modules if isinstance(module, FSDPModule)}


@contextlib.contextmanager
def _hooks_restored(root: Any) -> Iterator[None]:
    """Restore FSDP's hooks afterwards. The tracker replaces them, and puts them back in another order."""
    handles = []
    tables = []  # each table of hooks, with a copy of it as it is now
    for module in _sharded_modules(root).values():
        state = module._get_fsdp_state()
        pre_forward = state._pre_forward_hook_handle
        post_forward = state._post_forward_hook_handle
        handles.append(_Handles(state, pre_forward, post_forward))
        for name in _HOOK_TABLES:
            table = vars(module)[name]
            tables.append((table, dict(table)))
    try:
        yield
    finally:
        fsdp_ids = set()
        for original_handles in handles:
            _put_back(original_handles)
            fsdp_ids |= {original_handles.pre_forward.id, original_handles.post_forward.id}
        for table, original in tables:
            kept = {key: hook for key, hook in original.items() if key in table or key in fsdp_ids}
            kept.update(table)
            table.clear()
            table.update(kept)


def _put_back(handles: _Handles) -> None:
    """Remove the tracker's hooks and methods from a module's state."""
    state = handles.state
    state._pre_forward_hook_handle.remove()
    state._post_forward_hook_handle.remove()
    state._pre_forward_hook_handle = handles.pre_forward
    state._post_forward_hook_handle = handles.post_forward
    if state._fsdp_param_group:
        vars(state._fsdp_param_group).pop("pre_backward", None)
        vars(state._fsdp_param_group).pop("post_backward", None)


def _report(tracker: _Tracker, root: Any, depth: int) -> dict[str, Any]:
    modules = {}
    for path, module in root.named_modules():
        level = path.count(".") + 2 if path else 1
        stats = tracker.memory_tracking.get(module) if level <= depth else None
        if not stats:
            continue
        states = {}
        for state, snapshots in stats.snapshots.items():
            states[state.value] = [_plain(snapshot) for snapshot in snapshots]
        modules[path or "(root)"] = states
    return {"peak": _plain(tracker.get_tracker_snapshot("peak")), "modules": modules}


def _plain(snapshot: dict[Any, dict[Any, int]]) -> dict[str, dict[str, int]]:
    plain = {}
    for device, sizes in snapshot.items():
        plain[str(device)] = {getattr(kind, "value", kind): size for kind, size in sizes.items()}
    return plain
