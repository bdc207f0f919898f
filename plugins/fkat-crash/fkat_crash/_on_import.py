"""What `fkat run` calls once torch is imported, and so before the job can make a process group."""

from fkat_torch.versions import record_collectives

__all__ = ["record_collectives"]
