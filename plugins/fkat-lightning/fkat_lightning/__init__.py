"""Bridge for Lightning's Trainer."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fkat_lightning._callback import FkatCallback

__all__ = ["FkatCallback"]


def __getattr__(name: str) -> object:
    # Every Trainer imports this package, and most have not opted in.
    if name == "FkatCallback":
        from fkat_lightning._callback import FkatCallback

        return FkatCallback
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
