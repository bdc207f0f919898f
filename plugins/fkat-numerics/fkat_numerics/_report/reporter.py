"""Records the incidents as findings, and keeps those up to date."""

import threading
import time
from collections.abc import Callable

import attrs

from fkat_core import Finding, Run, Timer
from fkat_numerics._records import Climb, Incident, Key, Origin
from fkat_numerics._report import wording
from fkat_numerics._report.claims import Claims
from fkat_numerics._report.history import History
from fkat_numerics._report.rerun import rerun_command

_WAIT_FOR_CLAIMS = 1.5  # seconds in which another rank may say that it had the fault earlier
_LOCK_TIMEOUT = 5.0
_STEPS_UNREAD = 10  # how long a large parameter may have gone unread, waiting for its turn


class Reporter:
    """Gives each incident one finding, on the rank where it began, and replaces that as more becomes known."""

    def __init__(
        self,
        run: Run,
        history: History,
        follows_a_divergence: Callable[[Incident], bool],
        climb_before: Callable[[Incident], Climb | None],
    ) -> None:
        self.has_named_operation = False
        self._run = run
        self._has_optimizer = False
        self._history = history
        self._follows_a_divergence = follows_a_divergence
        self._climb_before = climb_before
        self._claims = Claims(run)
        self._seen_at: dict[Key, float] = {}
        self._ranks: dict[Key, list[int]] = {}
        self._states: dict[Key, tuple[object, ...]] = {}
        self._findings: dict[Key, Finding] = {}
        self._losses: dict[Key, Finding] = {}  # other plugins' `non_finite_loss` findings, kept for their lines
        self._sent: set[Finding] = set()
        self._lock = threading.Lock()
        self._timer: Timer | None = None

    def notice(self) -> None:
        """Tell other ranks of the new incidents. The training thread does no more, and a timer does the reporting."""
        for key, incident in self._history.incidents.items():
            if key in self._seen_at:
                continue
            if self._run.world_size > 1 and key != "loss":
                self._claims.make(incident)
            if self._run.bridge.optimizers:
                self._has_optimizer = True
            self._seen_at[key] = time.monotonic()
            if not self._run.closing:
                self._report_soon()

    def report(self, final: bool = False) -> None:
        if not self._lock.acquire(timeout=_LOCK_TIMEOUT):
            return  # the timer is stuck on the run folder, which must not hold up the job's end
        try:
            seen = {key: self._history.incidents[key] for key in list(self._seen_at)}
            self._settle_ranks(seen, final)
            for key, ranks in self._ranks.items():
                incident = seen[key]
                # A fault in every step is written down ever more rarely.
                count = incident.count if final else incident.count.bit_length()
                state = (count, incident.origin, final)
                if self._states.get(key) != state:
                    self._states[key] = state
                    self._send(incident, ranks)
            if final:
                self._warn_of_lost_weights()
        finally:
            self._lock.release()

    def add_operation(self, origin: Origin, step: int) -> None:
        has_peers = self._run.world_size > 1
        finding = wording.operation_finding(origin, step, self._run.rank, has_peers)
        if finding:
            self.has_named_operation = True
            self._add(finding)

    def take_over(self, loss: Finding) -> bool:
        """Whether another plugin's `non_finite_loss` is part of an incident. If so, it is withdrawn."""
        with self._lock:
            for key, ranks in self._ranks.items():
                incident = self._history.incidents[key]
                if incident.accounts_for_loss_at(loss.step or 0):
                    self._run.withdraw_finding(loss)
                    if key not in self._losses:
                        self._losses[key] = loss
                        self._send(incident, ranks)
                    return True
        return False

    def _report_soon(self) -> None:
        if self._timer is None:
            self._timer = self._run.every(_WAIT_FOR_CLAIMS / 3, self.report, own_thread=False)
        self._timer.trigger()

    def _warn_of_lost_weights(self) -> None:
        """Warn of weights that became non-finite without the loss or the gradients ever showing it."""
        history = self._history
        if history.lost and not history.is_over:
            self._run.warn(wording.lost_weights(history.lost))
            if history.update_origin:
                self.add_operation(*history.update_origin)

    def _settle_ranks(self, seen: dict[Key, Incident], final: bool) -> None:
        """Decide on which ranks each new incident began, once the others have had time to claim it."""
        due = time.monotonic() - (0 if final else _WAIT_FOR_CLAIMS)
        ripe = {}
        for key, incident in seen.items():
            if key in self._ranks:
                continue
            if self._run.world_size == 1 or key == "loss":  # finite gradients spread nothing
                self._ranks[key] = [self._run.rank]
            elif self._seen_at[key] <= due:
                ripe[key] = incident
        if ripe:
            self._claims.gather(list(ripe.values()))
            self._ranks |= {key: self._claims.ranks(incident) for key, incident in ripe.items()}

    def _send(self, incident: Incident, ranks: list[int]) -> None:
        """Add or update the incident's finding. Once a window has found the operation, its finding replaces that."""
        finding = self._finding_for(incident, ranks) if ranks else None
        if finding is None:
            return
        climb = self._climb_before(incident)
        if climb:
            finding = wording.after_a_climb(finding, climb)
        before = self._findings.get(incident.key)
        self._findings[incident.key] = finding
        if before and before.identity != finding.identity:
            self._run.withdraw_finding(before)
        self._add(finding)

    def _finding_for(self, incident: Incident, ranks: list[int]) -> Finding | None:
        """The incident's finding, or None if another rank is to report it or `loss_diverging` covers it."""
        run = self._run
        has_peers = run.world_size > 1
        rerun = rerun_command(self._steps_to_trace(incident))
        fault = wording.fault_finding(incident, ranks[0], ranks if has_peers else None, rerun)
        operation = wording.operation_finding(
            incident.origin,
            incident.origin_step,
            run.rank,
            has_peers,
        )
        # Ranks that all had it in their weights ran the same update, which is said once.
        if operation and (ranks[0] == run.rank or incident.first == "gradients"):
            self.has_named_operation = True
            return wording.with_its_effects(operation, fault)
        if ranks[0] != run.rank or self._claims.is_operation_known(incident):
            return None
        if self._follows_a_divergence(incident):
            return None
        loss = self._losses.get(incident.key)
        if loss and loss.location:
            return attrs.evolve(
                fault,
                location=loss.location,
                function=loss.function,
                source=loss.source,
            )
        return fault

    def _steps_to_trace(self, incident: Incident) -> str:
        last = incident.last_step if incident.skipped else incident.began
        first = last
        if incident.weights_first and not incident.weights_first.is_complete:
            first -= _STEPS_UNREAD
        elif not self._has_optimizer:  # such a step is known to have begun only after its forward pass
            first -= 1
        first = max(first, 1)
        return f"{first}-{last}" if first < last else str(last)

    def _add(self, finding: Finding) -> None:
        if finding not in self._sent:
            self._sent.add(finding)
            self._run.add_finding(finding)
