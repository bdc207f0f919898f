"""What to collect, and around which functions."""

import fnmatch
import pkgutil
from collections.abc import Callable
from typing import Any, Literal

import attrs

from fkat_core import option

Kind = Literal["host", "cuda", "allocator_history", "fsdp"]
Units = Literal["auto", "B", "KiB", "MiB", "GiB"]

MEASURES = (
    "rss_pre_forward",
    "rss_post_forward",
    "rss_diff",
    "saved_pre_forward",
    "saved_post_forward",
    "saved_bytes",
    "own_saved_bytes",
)


_HOOK_OPTIONS = ("pre_forward_hooks", "post_forward_hooks", "reset_hooks", "saved_tensor_hooks")


@attrs.frozen
class Options:
    """The settings of memprofiler."""

    functions: tuple[str, ...] = option(("*",), "The functions that get snapshots: training_step, and marked ones")
    host_functions: tuple[str, ...] = option((), "Further functions that get RSS and VMS")
    cuda_functions: tuple[str, ...] = option((), "Further functions that get CUDA's statistics")
    allocator_history: bool = option(False, "Record the CUDA allocator's history in all of `functions`")
    allocator_history_functions: tuple[str, ...] = option((), "Record it in these")
    fsdp: bool = option(False, "Track FSDP2's memory by module in all of `functions`")
    fsdp_functions: tuple[str, ...] = option((), "Track it in these")
    fsdp_root: str = option("", "The path of the FSDP2 module to track; by default the outermost")
    fsdp_depth: int = option(2, "How many levels of modules FSDP2's report has", minimum=1)
    fsdp_table: bool = option(True, "Write FSDP2's report as a table too")
    units: Units = option("auto", "The unit of the tables. Other files are in bytes")
    max_calls: int = option(8, "The calls of one function that are recorded in a step", minimum=1)
    module_hooks: bool = option(True, "Measure around each module's forward")
    saved_tensors: bool = option(True, "Find the bytes that each module saves for backward")
    compiled: Literal["compiled", "eager"] = option(
        "compiled", "How compiled code runs in a window. Left compiled, it is measured as a whole"
    )
    pre_forward_hooks: tuple[Any, ...] = option((), "Callables or dotted paths, called with (module, args)")
    post_forward_hooks: tuple[Any, ...] = option((), "Likewise, called with (module, args, output)")
    reset_hooks: tuple[Any, ...] = option((), "Likewise, called with (model, attributes) after each batch")
    saved_tensor_hooks: tuple[Any, ...] = option((), "A pack hook and, if it needs one, an unpack hook")
    attributes: tuple[str, ...] = option(MEASURES, "What is saved of each module: our measures, and your hooks'")
    formats: tuple[Literal["json", "yaml", "pickle"], ...] = option(("json", "yaml"), "The report's formats")

    def __attrs_post_init__(self) -> None:
        if len(self.saved_tensor_hooks) > 2:
            raise ValueError("saved_tensor_hooks takes a pack hook and an unpack hook, and no more")
        if not self.formats:
            raise ValueError("formats needs at least one of json, yaml and pickle")
        if self.saved_tensor_hooks and not self.saved_tensors:
            raise ValueError("saved_tensor_hooks has no effect while saved_tensors is off")
        for name in _HOOK_OPTIONS:
            hooks = getattr(self, name)
            if hooks and not self.module_hooks:
                raise ValueError(f"{name} has no effect while module_hooks is off")
            if not all(isinstance(hook, str) or callable(hook) for hook in hooks):
                raise ValueError(f"{name} takes callables or dotted paths")

    @property
    def wants_cuda(self) -> bool:
        wants_history = self.allocator_history or self.allocator_history_functions
        return bool(self.cuda_functions or wants_history)

    def collects(self, kind: Kind, function: str) -> bool:
        patterns = getattr(self, f"{kind}_functions")
        is_on_everywhere = getattr(self, kind, True)  # host and cuda have no switch
        if is_on_everywhere:
            patterns = (*patterns, *self.functions)
        if function in patterns:
            return True
        return any(fnmatch.fnmatchcase(function, pattern) for pattern in patterns)

    def hooks(self, name: str) -> list[Callable[..., Any]]:
        """The callables of a hook option. They are looked up only now, as the script may define them during the run."""
        found = []
        for hook in getattr(self, name):
            try:
                found.append(pkgutil.resolve_name(hook) if isinstance(hook, str) else hook)
            except (ImportError, AttributeError, ValueError) as error:
                raise ValueError(f'{name}: cannot find "{hook}" ({error})') from None
        return found
