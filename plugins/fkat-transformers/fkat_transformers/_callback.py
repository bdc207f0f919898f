"""The callback with which a script opts in."""

from typing import Any

from transformers import TrainerCallback

from fkat_transformers._attach import attach


class FkatCallback(TrainerCallback):  # type: ignore[misc]
    """Records the Trainer's work in the script's run.

    It takes the settings that `fkat_core.Run` takes: `FkatCallback(plugins="memray", memray={"schedule": ...})`.
    """

    def __init__(self, **settings: Any) -> None:
        self.fkat_settings = settings
        attach()

    def on_init_end(self, *_: Any, **__: Any) -> None:
        attach()  # it may have been pickled into another process
