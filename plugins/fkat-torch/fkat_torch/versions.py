"""The versions of torch that are supported, and what differs between them. All of it needs torch to be imported."""

import functools
import os
import re
import sys
from typing import Any

OLDEST = (2, 6)
"""The first release that is supported."""
NEWEST = (2, 16)
"""The last release that was tested."""

# The second is the name that NCCL's own record had, before gloo shared it.
_RECORD_SIZES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
_RECORDED_COLLECTIVES = 2000  # torch's own default, from 2.11 on


def release() -> tuple[int, int]:
    """The release of the job's torch, as `(2, 13)`."""
    major, minor = re.findall(r"\d+", _torch().__version__)[:2]
    return int(major), int(minor)


def complaint() -> str | None:
    """A warning for the user if the job's torch is not a supported version, and otherwise None."""
    if OLDEST <= release() <= NEWEST:
        return None
    supported = "{}.{} to {}.{}".format(*OLDEST, *NEWEST)
    mismatch = f"torch {_torch().__version__} is not among the supported versions, {supported}"
    return f"{mismatch}, so parts of fkat may be off."


def record_collectives() -> None:
    """Turn on torch's record of collectives where it is off by default. That works until the first process group."""
    if release() >= (2, 11) or _has_process_group():
        return
    if not any(name in os.environ for name in _RECORD_SIZES):
        os.environ[_record_size_variable()] = str(_RECORDED_COLLECTIVES)


def why_collectives_are_unrecorded() -> str | None:
    """Why torch keeps no record of collectives, as a clause for the user. None if it does keep one."""
    if release() < (2, 8) and _has_process_group() and not _uses_nccl():
        return "torch records gloo's collectives only from 2.8 on"
    size = next((os.environ[name] for name in _RECORD_SIZES if name in os.environ), None)
    if size == "0" or (size is None and release() < (2, 11)):
        setting = f"{_record_size_variable()}={_RECORDED_COLLECTIVES}"
        return f"torch records no collectives unless {setting} is set at launch"
    return None


def shows_saved_tensors() -> bool:
    """Whether a tensor that autograd has saved can be read without running the hooks that unpack it."""
    return hasattr(_torch()._C._autograd.SavedTensor, "data")


def recompiles_for_dispatch_modes() -> bool:
    """Whether compiled code is compiled again when it is called under a dispatch mode."""
    return not hasattr(_dispatch_mode_class(), "ignore_compile_internals")


def recompiles_for_global_hooks() -> bool:
    """Whether compiled code is compiled again when a hook has been registered for all modules. It needs Dynamo."""
    return release() < (2, 11) or not _torch()._dynamo.config.skip_nnmodule_hook_guards


def failed_guard(metrics: Any, previous_id: str) -> str:
    """Why Dynamo compiled again, from that compilation's metrics or, in older releases, its list of failed guards."""
    reason = getattr(metrics, "recompile_reason", None)
    if reason:
        return str(reason)
    for failures in list(_torch()._dynamo.utils.guard_failures.values()):
        for failure in map(str, list(failures)):
            if failure.startswith(f"{previous_id}: "):
                return failure
    return ""


def profiler_bears_a_stray_return() -> bool:
    """Whether a profiler that records stacks survives the return of a built-in whose call it did not see.

    Python reports such a return if another hook saw the call, as of a `next` inside which the profiler was started.
    """
    return release() >= (2, 8)


def is_tracing_symbolically() -> bool:
    """Whether `torch.fx.symbolic_trace` is at work."""
    tracing = _torch().fx._symbolic_trace
    if hasattr(tracing, "is_fx_symbolic_tracing"):
        return bool(tracing.is_fx_symbolic_tracing())
    return bool(tracing.is_fx_tracing())


def route_higher_order_operators(mode: type) -> None:
    """Have `torch.cond` and its kin go to this dispatch mode. Older releases fail if it has no rule for each."""
    if hasattr(_dispatch_mode_class(), "supports_higher_order_operators"):
        return
    for operator in list(_torch()._ops._higher_order_ops.values()):
        operator.python_key_table[mode] = functools.partial(_hand_to_mode, operator)


def is_compiling_a_branch() -> bool:
    """Whether `torch.cond` or its kin is compiling, which they do even in eager code."""
    utilities = _torch()._higher_order_ops.utils
    if hasattr(utilities, "_in_hop_compile"):
        return bool(utilities._in_hop_compile())
    frame = sys._getframe().f_back
    while frame is not None:
        if str(frame.f_globals.get("__name__")).startswith("torch._higher_order_ops."):
            return True
        frame = frame.f_back
    return False


def uses_tf32(in_convolutions: bool) -> bool:
    """Whether CUDA computes fp32 convolutions, or else matrix products, in TF32."""
    backends = _torch().backends
    if release() < (2, 9):
        backend = backends.cudnn if in_convolutions else backends.cuda.matmul
        return bool(backend.allow_tf32)
    backend = backends.cudnn.conv if in_convolutions else backends.cuda.matmul
    return bool(backend.fp32_precision == "tf32")


def _hand_to_mode(operator: Any, mode: Any, /, *args: Any, **kwargs: Any) -> Any:
    return mode.__torch_dispatch__(operator, (), args, kwargs)


def _record_size_variable() -> str:
    return _RECORD_SIZES[0] if release() >= (2, 8) else _RECORD_SIZES[1]


def _has_process_group() -> bool:
    distributed = _torch().distributed
    return bool(distributed.is_available() and distributed.is_initialized())


def _uses_nccl() -> bool:
    return "nccl" in _torch().distributed.get_backend()


def _dispatch_mode_class() -> Any:
    return _torch().utils._python_dispatch.TorchDispatchMode


def _torch() -> Any:
    return sys.modules["torch"]
