"""The states of a plain loop, and the events that move it between them.

There are three machines. An event that is not listed for a state leaves that state as it is.

`Step` is how far the current training step has got. `LoopMachine` moves it.

    From                      Event          To        What shows it
    EMPTY                     FETCH          FETCHED   a loader gave a batch
    EMPTY, FETCHED            BACKWARD       HAS_LOSS  a backward pass began
    EMPTY, FETCHED, HAS_LOSS  UPDATE         UPDATED   an optimizer stepped
    FETCHED, HAS_LOSS         END_BATCH      EMPTY     the next batch began without an update, or the data ran out
    any                       END_STEP       EMPTY     all optimizers have stepped, or what follows an update began

`Stage` is which stages are open in the driver. `LoopMachine` moves it, mostly as `Inputs` asks.

    From                      Event           To                What shows it
    IDLE                      TRAIN           TRAINING          a training loader, a backward pass or an update
    VALIDATING_ALONE          TRAIN           VALIDATING        the same, from a plugin's hook while stages change
    IDLE                      VALIDATE        VALIDATING_ALONE  a loader read under `no_grad`, with the model in `eval`
    TRAINING                  VALIDATE        VALIDATING        `no_grad`, `eval`, or batches with no backward pass
    VALIDATING_ALONE          END_VALIDATION  IDLE              `model.train()`, or training begins
    VALIDATING                END_VALIDATION  TRAINING          `model.train()`, a checkpoint, or training goes on
    any                       RESET           IDLE              this bridge has lost the run, which ends the step too

`Control` is whether this bridge drives the run. `RunControl` moves it.

    From                      Event          To        What shows it
    WAITING, YIELDED          ATTACH         DRIVING   an optimizer (WAITING only), a backward pass or an update
    DRIVING                   DETACH         WAITING   the bridge is attaching again, or has failed
    WAITING, DRIVING          YIELD          YIELDED   another bridge drives, or the run has ended

A move is two lookups, `STEP_AFTER[event][state]`, so that it costs a training step no Python call. For the same
reason these are `StrEnum`s: a plain `Enum` is hashed in Python.
"""

from collections.abc import Iterable
from enum import StrEnum, auto
from typing import TypeVar


class Step(StrEnum):
    """How far the current training step has got."""

    EMPTY = auto()
    FETCHED = auto()
    """There is a batch, for training or validation, and no backward pass on it yet."""
    HAS_LOSS = auto()
    UPDATED = auto()
    """One optimizer has stepped. Others may yet do so."""


class StepEvent(StrEnum):
    """What moves a `Step`."""

    FETCH = auto()
    BACKWARD = auto()
    UPDATE = auto()
    END_BATCH = auto()
    END_STEP = auto()


class Stage(StrEnum):
    """Which stages are open in the driver."""

    IDLE = auto()
    TRAINING = auto()
    VALIDATING = auto()
    """Inside the training stage, which stays open."""
    VALIDATING_ALONE = auto()
    """With no training stage around it, as before the first step."""


class StageEvent(StrEnum):
    """What moves a `Stage`."""

    TRAIN = auto()
    VALIDATE = auto()
    END_VALIDATION = auto()
    RESET = auto()


class Control(StrEnum):
    """Whether this bridge drives the run."""

    WAITING = auto()
    DRIVING = auto()
    YIELDED = auto()
    """We gave the run up. Only a backward pass or an update reclaims it: a loader or optimizer may be the other's."""


class ControlEvent(StrEnum):
    """What moves a `Control`."""

    ATTACH = auto()
    DETACH = auto()
    YIELD = auto()


_State = TypeVar("_State", bound=StrEnum)
_Event = TypeVar("_Event", bound=StrEnum)


def _table(*rows: tuple[Iterable[_State], _Event, _State]) -> dict[_Event, dict[_State, _State]]:
    """Build `table[event][state]`, the next state, from rows of (states before, event, state after).

    Every event is allowed in every state, as a script and its plugins may do anything in any order.
    """
    table = {}
    for _, event, target in rows:
        table[event] = {state: state for state in type(target)}
    for sources, event, target in rows:
        table[event].update(dict.fromkeys(sources, target))
    return table


STEP_AFTER = _table(
    ([Step.EMPTY], StepEvent.FETCH, Step.FETCHED),
    ([Step.EMPTY, Step.FETCHED], StepEvent.BACKWARD, Step.HAS_LOSS),
    ([Step.EMPTY, Step.FETCHED, Step.HAS_LOSS], StepEvent.UPDATE, Step.UPDATED),
    ([Step.FETCHED, Step.HAS_LOSS], StepEvent.END_BATCH, Step.EMPTY),
    (Step, StepEvent.END_STEP, Step.EMPTY),
)

STAGE_AFTER = _table(
    ([Stage.IDLE], StageEvent.TRAIN, Stage.TRAINING),
    ([Stage.VALIDATING_ALONE], StageEvent.TRAIN, Stage.VALIDATING),
    ([Stage.IDLE], StageEvent.VALIDATE, Stage.VALIDATING_ALONE),
    ([Stage.TRAINING], StageEvent.VALIDATE, Stage.VALIDATING),
    ([Stage.VALIDATING_ALONE], StageEvent.END_VALIDATION, Stage.IDLE),
    ([Stage.VALIDATING], StageEvent.END_VALIDATION, Stage.TRAINING),
    (Stage, StageEvent.RESET, Stage.IDLE),
)

CONTROL_AFTER = _table(
    ([Control.WAITING, Control.YIELDED], ControlEvent.ATTACH, Control.DRIVING),
    ([Control.DRIVING], ControlEvent.DETACH, Control.WAITING),
    ([Control.WAITING, Control.DRIVING], ControlEvent.YIELD, Control.YIELDED),
)

TRAINING_IS_OPEN = frozenset({Stage.TRAINING, Stage.VALIDATING})
IN_VALIDATION = frozenset({Stage.VALIDATING, Stage.VALIDATING_ALONE})
TRAINED_ON = frozenset({Step.HAS_LOSS, Step.UPDATED})
