"""Surrounds the Trainer's entry points. A callback alone would see neither the Trainer nor its exceptions."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

_ENTRY_POINTS = ("train", "evaluate", "predict", "evaluation_loop")

_holders = 0
_replaced: dict[str, tuple[Any, Any]] = {}
_recordings: dict[int, Any] = {}


def attach() -> None:
    """A Trainer that has not opted in is still left alone."""
    global _holders
    _holders += 1
    trainer_class = importlib.import_module("transformers.trainer").Trainer
    for name in _ENTRY_POINTS:
        if name not in _replaced:
            original = getattr(trainer_class, name)
            _replaced[name] = original, _recorded(name, original)
            setattr(trainer_class, name, _replaced[name][1])


def detach() -> None:
    global _holders
    _holders -= 1
    trainer_class = importlib.import_module("transformers.trainer").Trainer
    for name, (original, wrapper) in list(_replaced.items()):
        if not _holders and getattr(trainer_class, name) is wrapper:
            setattr(trainer_class, name, original)
            del _replaced[name]


def _recorded(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def wrapper(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        from fkat_transformers._recording import Recording

        is_outermost = id(trainer) not in _recordings
        if is_outermost:
            _recordings[id(trainer)] = Recording(trainer)
        recording = _recordings[id(trainer)]
        try:
            if is_outermost:
                recording.open(is_training=name == "train")
            has_opened_stage = recording.entered(name, args, kwargs)
            result = original(trainer, *args, **kwargs)
            recording.left(name, has_opened_stage, result)
        except BaseException as error:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next  # leave this frame out
            recording.raised(error, is_outermost)
            raise
        finally:
            if is_outermost:
                del _recordings[id(trainer)]
                recording.close()
        if is_outermost:
            recording.exit_if_terminated()
        return result

    return wrapper
