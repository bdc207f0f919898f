"""Whether compiled code may be run eagerly, since fused kernels and CUDA graphs bypass the dispatcher."""

import torch


def has_compiled_flex_attention() -> bool:
    """Whether a compiled graph uses flex attention. Run eagerly, it holds every score: too much for a long context."""
    sources = list(torch.fx.graph_module._loader.eval_cache.values())
    return any("higher_order.flex_attention" in source for source in sources)
