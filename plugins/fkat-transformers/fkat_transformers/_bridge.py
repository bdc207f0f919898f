"""What plugins may ask of a Hugging Face Trainer."""

import contextlib
import errno
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fkat_core import Bridge, Stop
from fkat_core.toolkit import patch


class EvaluationStopped(SystemExit):
    """Raised to end an evaluation early. The Trainer has no other way, and partial results would pass for whole."""


class TrainerBridge(Bridge):
    """Lets plugins read a Hugging Face Trainer's state, save a checkpoint through it, and stop it."""

    name = "transformers"
    validates_in_step = True

    def __init__(self, trainer: Any, is_training: bool) -> None:
        super().__init__(trainer.model)
        self.trainer = trainer
        self.can_checkpoint = is_training
        self.single_process = trainer.args.world_size == 1
        self.is_evaluating = False
        self.is_halted = False
        self.results: dict[str, Any] | None = None

    @property  # type: ignore[misc]
    def optimizers(self) -> Sequence[Any]:
        optimizer = self.trainer.optimizer
        if optimizer is None:
            return []
        return [getattr(optimizer, "optimizer", optimizer)]  # without Accelerate's wrapper

    @property
    def loggers(self) -> Sequence[Any]:
        return list(self.trainer.callback_handler.callbacks)

    @property
    def epoch(self) -> int:
        return int(self.trainer.state.epoch or 0)

    def validation_results(self) -> dict[str, Any] | None:
        return self.results

    def save_checkpoint(self, stem: str) -> str:
        """Write the Trainer's own checkpoint folder, which has no suffix. A URL raises ValueError on every rank."""
        if "://" in stem:
            raise ValueError("the Trainer writes checkpoints to local folders only")
        trainer = self.trainer
        path = Path(stem).absolute()
        scratch = path.with_name(f".{path.name}.part")
        name = f"checkpoint-{trainer.state.global_step}"
        with (
            patch(trainer, "_get_output_dir", lambda trial: str(scratch)),
            patch(trainer.args, "save_only_model", False),
            patch(trainer.args, "save_total_limit", None),
            patch(trainer.args, "push_to_hub", False),
        ):
            trainer._save_checkpoint(trainer.model_wrapped, None)
        trainer.accelerator.wait_for_everyone()
        if trainer.is_local_process_zero():
            # Another node that shares the folder may have been first.
            with contextlib.suppress(FileNotFoundError):
                _move(scratch / name, path)
                scratch.rmdir()
            self._offer_for_resuming(path, name)
        trainer.accelerator.wait_for_everyone()
        return stem

    def _offer_for_resuming(self, path: Path, name: str) -> None:
        """Link to the checkpoint from the output folder, as `resume_from_checkpoint=True` looks there alone."""
        link = Path(self.trainer.args.output_dir, name)
        if self.trainer.args.should_save:
            with contextlib.suppress(OSError):
                link.parent.mkdir(parents=True, exist_ok=True)
                if link.is_symlink():  # to an earlier stop at this step, which may be gone
                    link.unlink()
                target = os.path.relpath(path.resolve(), link.parent.resolve())
                link.symlink_to(target, target_is_directory=True)

    def halt(self, stop: Stop) -> None:
        if stop.exit_code:
            raise SystemExit(stop.exit_code)
        self.is_halted = True
        self.keep_halted()
        if self.is_evaluating:
            raise EvaluationStopped(0)

    def keep_halted(self) -> None:
        """After `halt`, set the Trainer's flags so that it stops without evaluating and saving once more."""
        if self.is_halted:
            control = self.trainer.control
            control.should_training_stop = True
            control.should_evaluate = False
            control.should_save = False


def _move(folder: Path, to: Path) -> None:
    try:
        folder.rename(to)
    except OSError as error:
        if error.errno == errno.ESTALE:  # how NFS may say that another node was first
            raise FileNotFoundError(folder) from error
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        shutil.rmtree(to)  # an earlier attempt stopped at the same step
        folder.rename(to)
