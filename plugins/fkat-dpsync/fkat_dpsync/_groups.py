"""Which data-parallel group this rank belongs to. Ranks of one group do the same work, so they can be compared."""

import os
import pkgutil
import sys

STRATEGIES = ("auto", "distributed", "env", "megatron")

_PARALLEL_STATE = "megatron.core.parallel_state"


def group_of(strategy: str, size: int | None, rank: int) -> int:
    """The number of the rank's group. `strategy` is one of STRATEGIES, or a dotted path."""
    if strategy not in STRATEGIES:
        return _ask_own_strategy(strategy)
    if strategy == "auto" and size is None and _is_megatron_in_use():
        strategy = "megatron"
    if strategy == "megatron":
        # Its groups are strided, so dividing the rank by their size would give two of them one number.
        return int(pkgutil.resolve_name(_PARALLEL_STATE).get_data_parallel_src_rank())
    if strategy == "env":
        rank = int(os.environ.get("RANK", 0))
    return rank // size if size else 0


def _is_megatron_in_use() -> bool:
    megatron = sys.modules.get(_PARALLEL_STATE)
    return bool(megatron and megatron.is_initialized())


def _ask_own_strategy(path: str) -> int:
    """The group's number from the user's function, or from the `dp_group_info` method of a class or an object."""
    strategy = pkgutil.resolve_name(path)
    if isinstance(strategy, type):
        strategy = strategy()
    ask = getattr(strategy, "dp_group_info", strategy)
    answer = ask()
    return int(answer[0] if isinstance(answer, tuple) else answer)
