"""Bridge for the Hugging Face Trainer."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fkat_transformers._callback import FkatCallback

__all__ = ["FkatCallback"]


def __getattr__(name: str) -> object:
    # Every run imports this package, and most have no use for transformers.
    if name == "FkatCallback":
        from fkat_transformers._callback import FkatCallback

        return FkatCallback
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
