"""Which data-parallel group this rank belongs to. Ranks of one group do the same work, so they can be compared."""

import os
import pkgutil
import sys

STRATEGIES = ("auto", "distributed", "env", "megatron")

_PARALLEL_STATE = "megatron.core.parallel_state"


def group_of(strategy: str, size: int | None, rank: int) -> int:
    if strategy == "auto":
        megatron = sys.modules.get(_PARALLEL_STATE)
        strategy = "megatron" if size is None and megatron and megatron.is_initialized() else "distributed"
    if strategy == "megatron":
        # Its groups are strided, so dividing the rank by their size would give two of them one number.
        return int(pkgutil.resolve_name(_PARALLEL_STATE).get_data_parallel_src_rank())
    if strategy in STRATEGIES:
        rank = int(os.environ.get("RANK", 0)) if strategy == "env" else rank
        return rank // size if size else 0
    own = pkgutil.resolve_name(strategy)
    own = own() if isinstance(own, type) else own
    answer = getattr(own, "dp_group_info", own)()
    return int(answer[0] if isinstance(answer, tuple) else answer)
