"""Memory by module, and activations saved for backward."""

from fkat_memprofiler._marks import profiled

__all__ = ["profiled"]
