"""The optimizer's learning rate, and what its scheduler was made for."""

import functools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from fkat_audit._evidence.origins import Origin, origins
from fkat_audit._evidence.snapshot import plain_number
from fkat_audit._study.calls import line_with
from fkat_audit._study.terms import LineOf
from fkat_audit._study_facts import Schedule
from fkat_torch.models import param_groups
from fkat_torch.objects import attributes

_MOST_RATES = 64
_TRAINER_ARGUMENTS = ("TrainingArguments", "Seq2SeqTrainingArguments", "SFTConfig")


class Schedules:
    """Follows the learning rate and the scheduler of the job's first optimizer."""

    def __init__(self, line_of: LineOf) -> None:
        self.optimizer_name: str | None = None
        self.optimizer_line: str | None = None
        self.rates: list[tuple[int, float]] = []
        self.schedule: Schedule | None = None
        self.weight_decay = 0.0
        self._optimizer: weakref.ref[Any] | None = None
        self._line_of = line_of

    def follow_first_of(self, optimizers: Sequence[Any]) -> None:
        """Follow the first optimizer, unless one is followed already. For a trainer's wrapper, take the one inside."""
        if self._optimizer is not None or not optimizers:
            return
        optimizer = optimizers[0]
        for made, origin in origins.optimizers.items():
            if param_groups(made) is param_groups(optimizers[0]):
                optimizer = made
                self.optimizer_line = self._line_that_set_up(origin)
        self.optimizer_name = type(optimizer).__name__
        self._optimizer = weakref.ref(optimizer)

    def _line_that_set_up(self, origin: Origin) -> str | None:
        """The line that made an optimizer or scheduler or, under the Hugging Face Trainer, its arguments."""
        arguments = None if origin.is_direct else line_with(_TRAINER_ARGUMENTS)
        return self._line_of(arguments or origin.frame)

    def read(self, step: int) -> None:
        groups = param_groups(self._optimizer()) if self._optimizer else []
        if not groups:
            return
        rate = max(plain_number(group.get("lr")) or 0.0 for group in groups)
        earlier = self.rates[::2] if len(self.rates) >= _MOST_RATES else self.rates
        self.rates = [*earlier, (step, rate)]
        self.weight_decay = max(plain_number(group.get("weight_decay")) or 0.0 for group in groups)
        self._read_scheduler(groups, step)

    def _read_scheduler(self, groups: Any, step: int) -> None:
        own = [
            (scheduler, origin)
            for scheduler, origin in origins.schedulers.items()
            if param_groups(attributes(scheduler).get("optimizer")) is groups
        ]
        if not own:
            return
        scheduler, origin = own[-1]
        settings = attributes(scheduler)
        length, warm_up = _plan(settings)
        self.schedule = Schedule(
            name=type(scheduler).__name__,
            line=self._line_that_set_up(origin),
            calls=_calls(settings),
            step=step,
            length=length,
            warm_up=warm_up,
            is_alone=len(own) == 1,
        )


def _calls(settings: Mapping[str, Any]) -> int:
    """The calls of a scheduler's `step`, including those before a resume."""
    last_epoch = plain_number(settings.get("last_epoch")) or 0
    step_count = plain_number(settings.get("_step_count")) or 1
    return int(max(last_epoch, step_count - 1))  # the constructor makes one call of its own


def _plan(settings: Mapping[str, Any]) -> tuple[int | None, int | None]:
    """The numbers of calls that the whole schedule and its warm-up take."""
    phases = settings.get("_schedule_phases")
    if "total_steps" in settings and type(phases) is list:
        return _whole(settings["total_steps"]), _whole(phases[0].get("end_step"))
    functions = settings.get("lr_lambdas")
    # As transformers makes them.
    if type(functions) is list and functions and type(functions[0]) is functools.partial:
        keywords = functions[0].keywords
        return _whole(keywords.get("num_training_steps")), _whole(keywords.get("num_warmup_steps"))
    return _whole(settings.get("T_max")), None


def _whole(value: Any) -> int | None:
    return round(value) if type(value) in (int, float) and abs(value) < 1e15 else None
