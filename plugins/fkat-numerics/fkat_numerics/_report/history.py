"""Turns the readings into incidents: what came first, whether it was a loss scaler's doing, and what it left."""

from collections.abc import Callable

from fkat_numerics._records import Incident, Key, Origin, Reading

_HALF_PRECISION_PATIENCE = 32  # for a loss scaler that is not torch's


class History:
    """The faults of one trial so far, at most one of each kind, and whether its weights are lost."""

    def __init__(self, scaler_patience: Callable[[], int | None]) -> None:
        self.incidents: dict[Key, Incident] = {}
        self.is_over = False
        """The weights have become non-finite, so every later fault is a mere consequence."""
        self.faults = 0
        """How many steps had a fault."""
        self.lost: Reading | None = None
        """The first reading with non-finite weights, while neither the loss nor the gradients show it."""
        self.update_origin: tuple[Origin, int] | None = None
        """What a window saw make the weights non-finite, and at which step."""
        self._scaler_patience = scaler_patience
        self._open: Reading | None = None  # a fault whose update is still to be seen
        self._skips: Incident | None = None

    @property
    def awaits_reading(self) -> bool:
        return not self.is_over and (self._open or self.lost) is not None

    def add(self, reading: Reading) -> None:
        if self._open and reading.step > self._open.step:
            self.conclude(reading)
        if self.is_over:
            return
        is_faulty = bool(reading.gradients) or reading.has_bad_loss
        if reading.origin and not is_faulty:
            self.update_origin = self.update_origin or (reading.origin, reading.step)
        shows_its_own_update = is_faulty and reading.is_late
        if reading.weights and not self._open and not shows_its_own_update:
            self.lost = self.lost or reading
            self.faults += 1
        elif reading.is_complete and not reading.weights:
            self.lost = None
        if not is_faulty:
            return
        if self.lost:
            self._end_with_weights(reading)
        elif self._open is None or _gravity(reading) > _gravity(self._open):
            self._open = reading

    def conclude(self, aftermath: Reading | None = None) -> None:
        """Judge the open fault. There is no `aftermath` if the job ended before its update."""
        fault = self._open
        if fault is None:
            return
        self._open = None
        incident = Incident(
            _key(fault),
            fault,
            aftermath=aftermath,
            origin=fault.origin,
            origin_step=fault.step,
        )
        self.is_over = bool(aftermath and aftermath.weights)
        patience = self._scaler_patience()
        if not patience and fault.is_half:
            patience = _HALF_PRECISION_PATIENCE
        if patience and not (self.is_over or fault.has_bad_loss):
            self._note_skip(incident, patience)
        else:
            self._note(incident)

    def _end_with_weights(self, reading: Reading) -> None:
        self.is_over = True
        origin, origin_step = self.update_origin or (reading.origin, reading.step)
        incident = Incident(
            _key(reading),
            reading,
            weights_first=self.lost,
            aftermath=reading,
            origin=origin,
            origin_step=origin_step,
        )
        self._note(incident)

    def _note_skip(self, incident: Incident, patience: int) -> None:
        """Count a step that a loss scaler skipped. That is normal, and a fault only after `patience` in a row."""
        if self._skips is None or incident.reading.step != self._skips.last_step + 1:
            self._skips = incident
        skips = self._skips
        skips.skipped += 1
        skips.last_step = incident.reading.step
        if skips.skipped >= patience:
            skips.count = skips.skipped
            self.faults += 1
            skips.adopt_origin_of(incident)
            self.incidents.setdefault("gradients", skips)

    def _note(self, incident: Incident) -> None:
        self.faults += 1
        if self.is_over and incident.key in self.incidents:
            incident.key = "fatal"
        first = self.incidents.setdefault(incident.key, incident)
        if first is not incident:
            first.count += 1
            first.last_step = incident.reading.step
            first.adopt_origin_of(incident)


def _key(fault: Reading) -> Key:
    return "gradients" if fault.gradients else "loss"


def _gravity(reading: Reading) -> tuple[bool, bool]:
    """How serious a reading is. Of the batches that accumulate into a step, the first of the worst stands for it."""
    return bool(reading.gradients), reading.has_bad_loss
