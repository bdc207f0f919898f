"""Notices that the job uses a GradScaler, whose gradients are meant to overflow now and then."""

import contextlib
import math

import torch

from fkat_torch.patching import Args, Kwargs, wrap

_HOPELESS_SCALE = 2.0**-6
_USUAL_PATIENCE = 32  # steps, for a scaler whose settings cannot be read
_LEAST_PATIENCE = 16
_METHOD = "_check_scale_growth_tracker"  # every enabled scaler calls it in `step` and `update`, subclasses too


class Scaler:
    """Looks out for a GradScaler, and works out how many steps it may skip before that is a fault."""

    def __init__(self) -> None:
        self.patience: int | None = None
        """The skipped steps in a row after which no scale is left to try. None if no scaler has been seen."""
        self._undo = contextlib.ExitStack()

    def look_out(self) -> None:
        """Patch GradScaler to notice its use. The first use removes the patch, so that later steps pay nothing."""
        self.remove()
        self.patience = None
        self._undo = wrap(torch.amp.GradScaler, _METHOD, self._notice)

    def remove(self) -> None:
        self._undo.close()

    def _notice(self, args: Args, kwargs: Kwargs) -> None:
        scaler = args[0]
        self.remove()
        self.patience = _USUAL_PATIENCE
        # From its settings, as the scale itself is on the device.
        with contextlib.suppress(AttributeError, TypeError, ValueError, ArithmeticError):
            backoffs = math.log(_HOPELESS_SCALE / scaler._init_scale, scaler._backoff_factor)
            self.patience = max(round(backoffs), _LEAST_PATIENCE)
