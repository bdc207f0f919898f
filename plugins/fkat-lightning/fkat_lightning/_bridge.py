"""What plugins may ask of a Lightning Trainer."""

import contextlib
import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fkat_core import Bridge, Stop
from fkat_core.toolkit import patch, upload
from fkat_lightning._step_loss import StepLoss


class LightningBridge(Bridge):
    """Lets plugins read a Lightning Trainer's state, save a checkpoint through it, and stop it."""

    name = "lightning"
    validates_in_step = True

    def __init__(self, trainer: Any, module: Any) -> None:
        super().__init__(module)
        self.trainer = trainer
        self.is_fitting = trainer.state.fn == "fit"
        self.can_checkpoint = self.is_fitting
        self.single_process = trainer.world_size == 1
        self._max_steps: int | None = None
        self.loss_of_step = StepLoss(trainer)
        self.step_losses = self.loss_of_step.take

    @property  # type: ignore[misc]
    def optimizers(self) -> Sequence[Any]:
        return list(self.trainer.optimizers)

    @property
    def loggers(self) -> Sequence[Any]:
        return list(self.trainer.loggers)

    @property
    def epoch(self) -> int:
        return int(self.trainer.current_epoch)

    def is_frameworks_handler(self, handler: object) -> bool:
        """Whether a signal handler is Lightning's alone. Lightning composes its own with any that the job had."""
        parts = getattr(handler, "signal_handlers", [handler])
        owners = [getattr(part, "__self__", None) for part in parts]
        return all(type(owner).__name__ == "_SignalConnector" for owner in owners)

    def validation_results(self) -> dict[str, Any]:
        return dict(self.trainer.callback_metrics)

    def save_checkpoint(self, stem: str) -> str:
        """Save `stem.ckpt` and return that path. Raises ValueError on every rank for a URL that it cannot write."""
        trainer = self.trainer
        path = f"{stem}.ckpt"
        writer = trainer.strategy.checkpoint_io
        if "Async" in type(writer).__name__:  # it would return before the file exists
            writer = getattr(writer, "checkpoint_io", None) or writer
        save = self._save_to_url if "://" in stem else self._save_to_disk
        with patch(trainer.strategy, "_checkpoint_io", writer):
            save(path)
        return path

    def _save_to_disk(self, path: str) -> None:
        # Lightning's own "atomic" save stages in the temporary folder, which may be another filesystem.
        scratch = Path(path).with_name(f".{Path(path).name}.part")
        self.trainer.save_checkpoint(scratch, weights_only=False)
        if self.trainer.local_rank == 0:
            # It may have been written on another node, or renamed from there.
            with contextlib.suppress(FileNotFoundError):
                os.replace(scratch, path)
        self.trainer.strategy.barrier()

    def _save_to_url(self, url: str) -> None:
        strategy = self.trainer.strategy
        problems: list[str] = []
        save = strategy.save_checkpoint
        # FSDP, DeepSpeed and the like have a method of their own, which takes a URL for a local path.
        if save.__qualname__ != "Strategy.save_checkpoint":
            raise ValueError(f"{type(strategy).__name__} writes checkpoints to local folders only")

        def save_or_note(checkpoint: dict[str, Any], *arguments: Any, **options: Any) -> None:
            try:
                if type(strategy.checkpoint_io).__name__ != "TorchCheckpointIO":
                    save(checkpoint, *arguments, **options)
                elif strategy.is_global_zero:
                    _upload(checkpoint, url)
            except Exception as error:  # the other ranks are waiting at a barrier
                problems.append(f"{type(error).__name__}: {error}")

        with patch(strategy, "save_checkpoint", save_or_note):
            self.trainer.save_checkpoint(url, weights_only=False)
        first_ranks_problems = strategy.broadcast(problems)
        if first_ranks_problems:
            raise ValueError(f"cannot write the checkpoint ({first_ranks_problems[0]})")

    def halt(self, stop: Stop) -> None:
        """Exit if the stop has an exit code, and otherwise end the Trainer's current loop.

        `trainer.should_stop` will not do: only fit obeys it, after validating and after `min_epochs`.
        """
        if stop.exit_code:
            raise SystemExit(self.exit_code(stop))
        if self.is_fitting:
            loop = self.trainer.fit_loop.epoch_loop
            self._max_steps = loop.max_steps
            loop.max_steps = self.trainer.global_step
            return
        fetcher = self.trainer._active_loop._data_fetcher
        if fetcher:
            fetcher.done = True
            getattr(fetcher, "batches", []).clear()

    def exit_code(self, stop: Stop) -> int:
        """The stop's exit code, but 0 on a rank that Lightning started itself: its failure gets rank 0 killed."""
        if self.trainer.local_rank == 0:
            return stop.exit_code
        strategy = self.trainer.strategy
        is_a_subprocess = "Subprocess" in type(strategy.launcher).__name__
        has_no_cluster = "Lightning" in type(strategy.cluster_environment).__name__
        was_started_by_lightning = is_a_subprocess and has_no_cluster and "RANK" not in os.environ
        return 0 if was_started_by_lightning else stop.exit_code

    def restore(self) -> None:
        """Give the Trainer back the `max_steps` that `halt` has replaced."""
        if self._max_steps is not None:
            self.trainer.fit_loop.epoch_loop.max_steps = self._max_steps
            self._max_steps = None

    def completed(self) -> tuple[int, int]:
        """The steps and batches that the Trainer has behind it."""
        steps = self.trainer.global_step
        batches = self.trainer.fit_loop.total_batch_idx + 1
        # With several optimizers, global_step counts each one's update.
        return min(steps, batches), batches


def _upload(checkpoint: dict[str, Any], url: str) -> None:
    """Write a checkpoint to a URL as Lightning does, except that Lightning would create a mistyped bucket."""
    import fsspec
    import torch

    content = io.BytesIO()
    torch.save(checkpoint, content)
    filesystem, target = fsspec.core.url_to_fs(url)
    upload(filesystem, target, content.getvalue())
