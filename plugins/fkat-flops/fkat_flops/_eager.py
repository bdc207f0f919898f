"""Has compiled code run eagerly for a while, since fused kernels and CUDA graphs bypass the dispatcher."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

import torch


class _Stance:
    """Stands in for Dynamo's stance. Once over it reads as the earlier one, even if the job has kept it."""

    def __init__(self, earlier: Any) -> None:
        self.earlier = earlier
        self.pid: int | None = os.getpid()  # not for DataLoader workers that are forked meanwhile

    @property
    def stance(self) -> Any:
        # torch.cond and its kin compile their branches even in eager code, and fail if they may not.
        applies = self.pid == os.getpid() and not torch._higher_order_ops.utils._in_hop_compile()
        return "force_eager" if applies else self.earlier.stance

    def __getattr__(self, name: str) -> Any:
        return getattr(self.earlier, name)


@contextlib.contextmanager
def compiled_code_runs_eagerly() -> Iterator[None]:
    frames: Any = sys.modules.get("torch._dynamo.eval_frame")
    if frames is None:
        yield
        return
    frames._stance = ours = _Stance(frames._stance)
    try:
        yield
    finally:
        ours.pid = None
        if frames._stance is ours:
            frames._stance = ours.earlier


def has_compiled_flex_attention() -> bool:
    """Run eagerly, it would hold every score in memory, which a long context does not survive."""
    sources = list(torch.fx.graph_module._loader.eval_cache.values())
    return any("higher_order.flex_attention" in source for source in sources)
