"""Records the incidents as findings, and keeps those up to date."""

import threading
import time

import attrs

from fkat_core import Finding, Run, Timer
from fkat_numerics._records import Incident, Key, Origin
from fkat_numerics._report import wording
from fkat_numerics._report.claims import Claims
from fkat_numerics._report.history import History
from fkat_numerics._report.rerun import rerun_command

_WAIT_FOR_CLAIMS = 1.5  # seconds in which another rank may say that it had the fault earlier
_LOCK_TIMEOUT = 5.0
_STEPS_UNREAD = 10  # for which a large parameter may have waited its turn


class Reporter:
    def __init__(self, run: Run, history: History) -> None:
        self.has_named_operation = False
        self._run = run
        self._has_optimizer = False
        self._history = history
        self._claims = Claims(run)
        self._seen_at: dict[Key, float] = {}
        self._ranks: dict[Key, list[int]] = {}
        self._states: dict[Key, tuple[object, ...]] = {}
        self._findings: dict[Key, Finding] = {}
        self._sent: set[Finding] = set()
        self._lock = threading.Lock()
        self._timer: Timer | None = None

    def notice(self) -> None:
        """From a hook, on the training thread, which only makes the claims. A timer does the rest."""
        for key, incident in self._history.incidents.items():
            if key not in self._seen_at:
                if self._run.world_size > 1 and key != "loss":
                    self._claims.make(incident)
                self._has_optimizer |= bool(self._run.bridge.optimizers)
                self._seen_at[key] = time.monotonic()
                if not self._run.closing:
                    self._timer = self._timer or self._run.every(_WAIT_FOR_CLAIMS / 3, self.report, own_thread=False)
                    self._timer.trigger()

    def report(self, final: bool = False) -> None:
        if not self._lock.acquire(timeout=_LOCK_TIMEOUT):
            return  # the timer is stuck on the run folder, which must not hold up the job's end
        try:
            seen = {key: self._history.incidents[key] for key in list(self._seen_at)}
            self._settle_ranks(seen, final)
            for key, ranks in self._ranks.items():
                incident = seen[key]
                # A fault in every step is written down ever more rarely.
                state = incident.count if final else incident.count.bit_length(), incident.origin, final
                if self._states.get(key) != state:
                    self._states[key] = state
                    self._send(incident, ranks)
            if final and (lost := self._history.lost) and not self._history.is_over:
                self._run.warn(wording.lost_weights(lost))
                self.add_operation(*self._history.update_origin or (None, 0))
        finally:
            self._lock.release()

    def add_operation(self, origin: Origin | None, step: int) -> None:
        if finding := wording.operation_finding(origin, step, self._run.rank, self._run.world_size > 1):
            self.has_named_operation = True
            self._add(finding)

    def explain(self, finding: Finding) -> Finding | None:
        """A `non_finite_loss` as it fits into our account. None while that is not settled."""
        step = finding.step or 0
        with self._lock:
            for key, incident in list(self._history.incidents.items()):
                is_its_step = step == incident.reading.step and not incident.weights_first
                cause = wording.consequence(incident) if incident.reading.step <= step else ""
                if (is_its_step or cause) and (ours := self._findings.get(key)) and ours.kind == finding.kind:
                    return attrs.evolve(ours, rank=finding.rank)
                if is_its_step and incident.reading.gradients and key in self._ranks:
                    return attrs.evolve(finding, advice="See the finding on that step's gradients.")
                if cause and not is_its_step and key in self._ranks:
                    message = f"{finding.message.removesuffix('.')}, because {cause}."
                    rank = finding.rank if self._run.world_size == 1 else None  # every rank has it, and it is said once
                    return Finding(finding.kind, message, rank, step, evidence=finding.evidence, key=finding.key)
        return None

    def _settle_ranks(self, seen: dict[Key, Incident], final: bool) -> None:
        new = {key: incident for key, incident in seen.items() if key not in self._ranks}
        alone = [key for key in new if self._run.world_size == 1 or key == "loss"]  # finite gradients spread nothing
        self._ranks |= {key: [self._run.rank] for key in alone}
        due = time.monotonic() - (0 if final else _WAIT_FOR_CLAIMS)
        if ripe := {key: one for key, one in new.items() if key not in alone and self._seen_at[key] <= due}:
            self._claims.gather(list(ripe.values()))
            self._ranks |= {key: self._claims.ranks(incident) for key, incident in ripe.items()}

    def _send(self, incident: Incident, ranks: list[int]) -> None:
        if not ranks:
            return
        if ranks[0] == self._run.rank:
            rerun = rerun_command(self._steps_to_trace(incident))
            finding = wording.fault_finding(incident, ranks[0], ranks if self._run.world_size > 1 else None, rerun)
            self._findings[incident.key] = finding
            self._add(finding)
        # Ranks that all had it in their weights ran the same update, which is said once.
        if ranks[0] == self._run.rank or incident.first == "gradients":
            self.add_operation(incident.origin, incident.origin_step)

    def _steps_to_trace(self, incident: Incident) -> str:
        first = last = incident.last_step if incident.skipped else incident.began
        if incident.weights_first and not incident.weights_first.is_complete:
            first -= _STEPS_UNREAD
        elif not self._has_optimizer:  # such a step is known to have begun only after its forward pass
            first -= 1
        return f"{max(first, 1)}-{last}" if max(first, 1) < last else str(last)

    def _add(self, finding: Finding) -> None:
        if finding not in self._sent:
            self._sent.add(finding)
            self._run.add_finding(finding)
