"""One training stage on one rank: when it is audited, and what is read at which moment. All on the training thread."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import attrs

from fkat_audit._data_audit import DataAudit
from fkat_audit._evidence.forward import ForwardWatch
from fkat_audit._evidence.gradients import WatchedParameters
from fkat_audit._evidence.inventory import Inventory
from fkat_audit._evidence.layout import read_layout
from fkat_audit._evidence.learning import LearningModules
from fkat_audit._evidence.modes import has_dropout, read_eval_parts
from fkat_audit._evidence.origins import origins
from fkat_audit._evidence.replica import ReplicaRecord
from fkat_audit._evidence.snapshot import Snapshot, take_snapshot
from fkat_audit._evidence.streaks import Streaks
from fkat_audit._evidence.weight_exchange import WeightExchange
from fkat_audit._exchange import Exchange
from fkat_audit._facts import BATCHES, TRAIL_STEPS
from fkat_audit._parameter_audit import ParameterAudit
from fkat_audit._study.recorder import StudyRecorder
from fkat_audit._timetable import FIRST_AUDIT, LATER_AUDITS, Timetable
from fkat_core import Frame, Phase, Run
from fkat_core.toolkit import collections_put_off, is_capturing, never_compiled
from fkat_torch.copies import Copies
from fkat_torch.models import is_training, part_left_out
from fkat_torch.ranks import has_peers

_MAX_BATCHES_IN_A_STEP = 64
_HOOKED_BATCHES = 12
_SECONDS_IN_ADVANCE = 0.1
# What a snapshot costs. It is not timed, as ranks are compared only at the steps at which they have all taken one.
_SECONDS_A_PARAMETER = 30e-6
_SECONDS_A_MODULE = 5e-6
_SECONDS_AN_OPTIMIZED_TENSOR = 1e-6
_SECONDS_TO_RECORD_A_PARAMETER = 30e-6
_LAST_PATIENCE = 0.5  # seconds, for samples that are still on their way when training is over


@attrs.define
class _Window:
    """The consecutive steps of one audit. It ends at `last_step` or at `last_batch`, whichever comes first."""

    first_step: int
    last_step: int
    last_batch: int
    hooked_until: int
    """The batch from which the forward hook is off again."""
    in_training: set[int] = attrs.field(factory=set)
    """The ids of the modules that were seen in train mode."""


class Auditor:
    """Audits one training stage: a few steps at its start, and a few more at ever longer intervals.

    In those steps it has the weights, gradients, modes and batches read. What they show goes into the notebook.
    """

    def __init__(self, run: Run, exchange: Exchange) -> None:
        self.batches = 0
        self.wake_at: float = 0
        """Until `batches` has reached this, `after_batch` has nothing to do."""
        self._run = run
        self._exchange = exchange
        self._account = run.budget.account("audit", advance=_SECONDS_IN_ADVANCE)
        self._first_step = run.step + 1
        self._copies = Copies()
        self._forward = ForwardWatch()
        self._timetable = Timetable()
        self._record = ReplicaRecord(self._first_step, exchange.notebook) if has_peers(run) else None
        self._data = DataAudit(self._copies, self._record, exchange.notebook)
        self._parameters = ParameterAudit(exchange.notebook)
        self._gradients = Streaks(exchange.notebook)
        self._learning = LearningModules(exchange.notebook)
        self._study = self._new_study()
        self._has_new_optimizer = False
        self._window: _Window | None = None
        self._watched: WatchedParameters | None = None
        self._weight_exchange: WeightExchange | None = None
        self._modules: list[weakref.ref[Any]] = []
        self._wrappers: list[weakref.ref[Any]] = []
        self._last_snapshot_step = 0
        self._last_snapshot_batch = 0
        self._last_trail = 0
        self._is_synchronized = True  # every update so far has followed a backward pass that DDP averaged
        self._last_backward_synchronized = True
        self._is_sharded = False
        self._is_paused = False
        self._model_has_trained = False
        self._stop_watching: Callable[[], None] | None = None
        self._open(FIRST_AUDIT)
        self._prepare()

    # What happens between audits

    def pause(self) -> None:
        """Pause the audit while another stage, such as validation, runs inside training."""
        self._is_paused = True
        self._forward.stop()
        self._study.evaluation_began()
        if self._model_has_trained:
            model = self._run.bridge.model
            if model is not None and not is_training(model):
                origins.guess_eval_call(model)

    def resume(self) -> None:
        self._is_paused = False
        self._timetable.note("validation")
        self.wake_at = 0

    def hear(self, event: str, subject: Any, frame: Frame | None) -> None:
        """Listens to `Origins`. It is called inside the job's own call, on any thread, so it only takes note."""
        if event == "load":
            self._study.weights_loaded(subject, (reference() for reference in self._modules))
            return
        if event == "pass":
            self._data.pass_began()
        elif event == "optimizer":
            self._data.optimizer_made()
            self._has_new_optimizer = self.batches > 0
            self._study.stop_following()
        if event == "eval":
            self._study.is_evaluated = True
            self._timetable.note_eval(subject, frame)
        elif self.batches:
            self._timetable.note((event, frame))
        self.wake_at = 0

    def _new_study(self) -> StudyRecorder:
        study = StudyRecorder(self._run, self._copies, self._exchange.notebook, self._wake)
        self._forward.on_call = study.close_look.module_called
        return study

    def _wake(self) -> None:
        self.wake_at = 0

    # Audited steps

    @collections_put_off()
    def after_batch(self, batch: Any, loss: Any) -> None:
        if is_capturing():
            return
        run = self._run
        if self._data.wanted > 0:
            self._data.see(batch, loss, run.step + 1, self.batches)
        window = self._window
        if window:
            self._note_modes(window)
            if not self._is_sharded:  # FSDP's parameters are only in place for the optimizer
                self._take_snapshot()
            if self._is_at_its_end(window):
                self._close(window)
        self._copies.hand_over()
        if not self._window and self._timetable.is_due(self.batches, self._parameters.has_doubts):
            self._open_if_there_is_time()
        self._prepare()

    def _is_at_its_end(self, window: _Window) -> bool:
        # The step that this batch may complete is not counted yet.
        step = self._run.step
        steps_done = step - window.first_step + 1
        is_cut_short = steps_done >= LATER_AUDITS and not self._account.has_time
        return step >= window.last_step or self.batches >= window.last_batch or is_cut_short

    def _open_if_there_is_time(self) -> None:
        if self._account.has_time:
            self._open(LATER_AUDITS)
        else:
            self._timetable.audited(self.batches)
            self._run.budget.leave_out("some of its later looks at the model, to keep to its share of the time.")

    @never_compiled
    def _phase_began(self, phase: Phase) -> None:
        if phase not in ("backward", "optimizer") or self._is_paused:
            return
        if is_capturing():
            self._copies.then(self._gradients.interrupt)
            return
        with self._run.driver.own_work(), collections_put_off():
            if phase == "backward":
                self._before_backward()
            elif self._window:
                self._is_synchronized &= self._last_backward_synchronized
                self._take_snapshot()

    def _before_backward(self) -> None:
        step = self._run.step + 1
        inventory = functools.cache(self._take_inventory)
        if not self._watched:
            inventory()
        assert self._watched
        if self._window:
            self._note_modes(self._window)
            wrappers = (reference() for reference in self._wrappers)
            self._last_backward_synchronized = all(
                wrapper is None or wrapper.require_backward_grad_sync for wrapper in wrappers
            )
            is_exact = not self._run.bridge.marked_by_hand
            self._watched.read(self._copies, step, is_exact, self._gradients.see)
            self._study.before_backward(inventory)
        if self._record and step > self._last_trail and self._follows_trail():
            self._last_trail = step
            see_trail = functools.partial(self._record.see_trail, step)
            self._watched.read_weights(self._copies, see_trail)
            if step == self._first_step + TRAIL_STEPS - 1:
                self._copies.then(self._post)

    def _follows_trail(self) -> bool:
        """Whether to sample a few weights in this step, to learn if the ranks' weights ever become equal."""
        steps = self._run.step + 1 - self._first_step
        if self._record is None or steps >= TRAIL_STEPS:
            return False
        return steps < FIRST_AUDIT or self._record.needs_trail

    def _open(self, steps: int) -> None:
        self._window = _Window(
            first_step=self._run.step + 1,
            last_step=self._run.step + steps,
            last_batch=self.batches + steps * _MAX_BATCHES_IN_A_STEP,
            hooked_until=self.batches + _HOOKED_BATCHES,
        )
        self._note_modes(self._window)
        if self._has_new_optimizer:  # the model may be another, or be trained in another way
            self._has_new_optimizer = False
            self._study.remove()
            self._study = self._new_study()
        self._study.begin_audit()
        self._copies.then(self._gradients.interrupt)

    def _close(self, window: _Window) -> None:
        self._window = None
        self._timetable.audited(self.batches)
        in_training = window.in_training | self._forward.ran_in_training
        self._forward.ran_in_training = set()
        note_modes = functools.partial(
            self._learning.end_audit,
            in_training=in_training,
            step=window.first_step,
        )
        inventory = self._take_inventory()
        self._account.spend(_SECONDS_TO_RECORD_A_PARAMETER * len(inventory.parameters))
        read_eval_parts(inventory, in_training, self._copies, note_modes)
        self._copies.then(self._parameters.write)
        if self._record and self._record.needs_trail and not self._weight_exchange:
            self._weight_exchange = WeightExchange(
                self._run,
                inventory,
                self._copies,
                self._weights_were_sent,
            )
        self._study.end_audit(inventory, lambda: self._parameters.waits_for_a_symptom)
        self._copies.then(self._post)

    def _prepare(self) -> None:
        """Install what the next batch needs, and nothing else."""
        window = self._window
        is_watching = bool(window) or self._follows_trail()
        if window and self.batches < window.hooked_until:
            self._forward.start()
            needs_inputs = self._record and self.batches < BATCHES and not self._data.has_batches
            self._forward.on_inputs = self._see_inputs if needs_inputs else None
        else:
            self._forward.stop()
        if is_watching and not self._stop_watching:
            self._stop_watching = self._run.watch_phases(self._phase_began)
        elif not is_watching:
            self._unwatch()
        next_look = self._study.after_batch(self.batches)
        self._copies.hand_over()
        if is_watching or self._data.wanted > 0 or self._copies.pending:
            self.wake_at = 0
        else:
            next_audit = self._timetable.next_batch(self._parameters.has_doubts)
            self.wake_at = min(next_audit, next_look)

    def _unwatch(self) -> None:
        stop = self._stop_watching
        self._stop_watching = None
        if stop:
            stop()

    def _see_inputs(self, tensors: list[Any]) -> None:
        if not is_capturing():
            self._data.see_inputs(tensors)

    def _take_inventory(self) -> Inventory:
        seen_running = (module for module, _ in self._forward.modules.items())
        inventory = Inventory(self._run.bridge, seen_running)
        self._modules = [weakref.ref(entry.module) for entry in inventory.entries]
        self._wrappers = list(map(weakref.ref, inventory.wrappers))
        self._is_sharded = bool(inventory.fsdp_modules)
        self._watched = WatchedParameters(inventory)
        if not inventory.is_whole:
            self._run.budget.leave_out(part_left_out())
        return inventory

    def _note_modes(self, window: _Window) -> None:
        for reference in self._modules:
            module = reference()
            if module is not None and is_training(module):
                window.in_training.add(id(module))
        if id(self._run.bridge.model) in window.in_training:
            self._model_has_trained = True

    def _take_snapshot(self) -> None:
        """Sample all parameters, once in a step or, while no update comes, now and then."""
        step = self._run.step + 1
        next_batch = self._last_snapshot_batch + max(4, self.batches // 8)
        if step == self._last_snapshot_step and self.batches < next_batch:
            return
        self._last_snapshot_step = step
        self._last_snapshot_batch = self.batches
        inventory = self._take_inventory()
        record = self._record
        self._account.spend(
            _SECONDS_A_PARAMETER * len(inventory.parameters)
            + _SECONDS_A_MODULE * len(inventory.entries)
            + _SECONDS_AN_OPTIMIZED_TENSOR * inventory.optimized
        )
        if self._window:
            self._note_modes(self._window)
        layout = read_layout(inventory) if record and has_peers(self._run) else None
        if record and step == self._first_step:
            modules = (entry.module for entry in inventory.entries)
            if any(is_training(module) and has_dropout(module) for module in modules):
                record.see_dropout()

        def see(snapshot: Snapshot) -> None:
            self._parameters.histories.see(snapshot)
            self._learning.see(snapshot)
            if record and layout:
                record.see(snapshot, layout, self._is_synchronized)

        take_snapshot(inventory, self._copies, step, self.batches, self._forward.take_calls(), see)

    def _weights_were_sent(self) -> None:
        assert self._record
        self._record.replica["sends_weights"] = True
        self._post()

    def _post(self) -> None:
        self._exchange.post(self._record.copy_to_post() if self._record else None)

    # The end

    def remove(self) -> None:
        self._forward.stop()
        self._study.remove()
        self._unwatch()
        if self._weight_exchange:
            self._weight_exchange.remove()

    def conclude(self) -> None:
        """At the end of training, check any suspect parameters once more, and post the final record."""
        if is_capturing() or not self.batches:
            return
        if self._window:
            self._close(self._window)

        def see(snapshot: Snapshot) -> None:
            self._parameters.histories.see_last(snapshot)
            if self._record:
                self._record.see_last(snapshot)

        self._copies.drain(_LAST_PATIENCE)
        if self._parameters.wants_last_look or (self._record and self._record.needs_trail):
            inventory = self._take_inventory()
            take_snapshot(inventory, self._copies, self._run.step, self.batches, [], see)
            self._copies.then(self._parameters.write)
        self._study.conclude()
        self._copies.then(functools.partial(self._exchange.notebook.note, is_complete=True))
        self._copies.drain(_LAST_PATIENCE)
        self._post()
