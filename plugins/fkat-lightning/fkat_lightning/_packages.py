"""The Lightning package that the script uses, and its base class for callbacks."""

import importlib
import importlib.util
import sys
import types
from typing import TYPE_CHECKING

__all__ = ["PACKAGES", "Callback", "callback_classes"]

PACKAGES = "lightning.pytorch", "pytorch_lightning"


def callback_classes() -> tuple[type, ...]:
    """The `Callback` class of each Lightning package that is imported or, if neither is, that is installed.

    Lightning comes as two packages, and importing the one that the script does not use would be waste.
    """
    chosen = [name for name in PACKAGES if name in sys.modules]
    if not chosen:
        chosen = [name for name in PACKAGES if importlib.util.find_spec(name.partition(".")[0])]
    if not chosen:
        raise ImportError("FkatCallback needs lightning or pytorch-lightning, and neither is installed")
    return tuple(importlib.import_module(name).Callback for name in chosen)


if TYPE_CHECKING:
    from lightning.pytorch import Callback
else:
    Callback = types.new_class("Callback", callback_classes())
