"""FSDP2's memory by module, from torch's own tracker, made unable to fail the job or to outstay its turn."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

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
    is_tracking = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or compiled code that runs under this mode stays eager for good

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.is_tracking:
            return super().__torch_dispatch__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        return func(*args, **(kwargs or {}))

    def _update_and_maybe_create_winfos(self, t: Any, reftype: Any, update_existing: bool = False) -> Any:
        # It would raise for a gradient that has been accumulating since before it started.
        return super()._update_and_maybe_create_winfos(t, reftype)

    def allow_another_forward(self, *_: object) -> None:
        """It raises if the root runs twice, and takes a module without a parent for the root."""
        self._mod_tracker.parents.add("fkat")


def find_root(model: Any, path: str) -> Any:
    """Raises LookupError, with the reason, if there is nothing that can be tracked."""
    if not isinstance(model, torch.nn.Module):
        raise LookupError("the run has no model: write Run(model=...)")
    sharded: dict[str, Any] = {name: each for name, each in model.named_modules() if isinstance(each, FSDPModule)}
    if not sharded:
        raise LookupError("no module has been given to fully_shard")
    if path and path not in sharded:
        raise LookupError(f'fsdp_root="{path}" is not an FSDP2 module, unlike {", ".join(map(repr, [*sharded][:5]))}')
    if any(len(module._get_fsdp_state()._modules) > 1 for module in sharded.values()):
        raise LookupError("torch's tracker cannot follow modules that were sharded together as a list")
    return sharded[path] if path else next(iter(sharded.values()))


@contextlib.contextmanager
def track(root: Any, optimizers: Sequence[Any], depth: int, keep: Callable[[dict[str, Any]], object]) -> Iterator[None]:
    # It gets no optimizer, or it would book all of a step that runs as a closure as the optimizer's state.
    tracker, was_in_inference_mode = _Tracker(root), torch.is_inference_mode_enabled()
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


@contextlib.contextmanager
def _hooks_restored(root: Any) -> Iterator[None]:
    """The tracker replaces FSDP's hooks, and puts them back in another order."""
    sharded = [(module, module._get_fsdp_state()) for module in root.modules() if isinstance(module, FSDPModule)]
    tables = [(table, dict(table)) for module, _ in sharded for table in map(vars(module).__getitem__, _HOOK_TABLES)]
    handles = [(state, state._pre_forward_hook_handle, state._post_forward_hook_handle) for _, state in sharded]
    try:
        yield
    finally:
        for state, before, after in handles:
            state._pre_forward_hook_handle.remove()
            state._post_forward_hook_handle.remove()
            state._pre_forward_hook_handle, state._post_forward_hook_handle = before, after
            for name in ("pre_backward", "post_backward") if state._fsdp_param_group else ():
                vars(state._fsdp_param_group).pop(name, None)
        ours = {handle.id for _, *pair in handles for handle in pair}
        for table, original in tables:
            kept = {key: hook for key, hook in original.items() if key in table or key in ours} | table
            table.clear()
            table.update(kept)


def _report(tracker: _Tracker, root: Any, depth: int) -> dict[str, Any]:
    modules = {}
    for path, module in root.named_modules():
        level = path.count(".") + 2 if path else 1
        if level <= depth and (stats := tracker.memory_tracking.get(module)):
            states = {state.value: [_plain(one) for one in calls] for state, calls in stats.snapshots.items()}
            modules[path or "(root)"] = states
    return {"peak": _plain(tracker.get_tracker_snapshot("peak")), "modules": modules}


def _plain(snapshot: dict[Any, dict[Any, int]]) -> dict[str, dict[str, int]]:
    return {
        str(device): {getattr(kind, "value", kind): size for kind, size in sizes.items()}
        for device, sizes in snapshot.items()
    }
