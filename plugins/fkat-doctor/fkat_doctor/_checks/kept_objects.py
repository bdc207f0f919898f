"""memory_leak in a container that has grown over several epochs or validations.

Such memory grows in stairs, amid what each validation takes and gives back, so the process's size alone hides it.
"""

from fkat_core import Finding
from fkat_doctor._analysis.keepers import Keeper, growing
from fkat_doctor._analysis.leaks import is_worth_reporting_early, leak_finding
from fkat_doctor._check import Check, Result, Results
from fkat_doctor._evidence.collector import Evidence
from fkat_doctor._evidence.growth import MB, Growth
from fkat_doctor._evidence.holders import Census
from fkat_doctor._evidence.host_memory import host_headroom

_LEAST_GROWTH = 24 * MB
_WORTH_WATCHING = 2 * MB
_FEWEST_PASSES = 3  # that end between one census and the next
_LEAST_PROCESS_SHARE = 0.5  # of the container's growth, by which the process must have grown
_STILL_GROWING = 0.6  # the share of the steps after which it must have been seen to


class KeptObjects(Check):
    order = 75
    runs_on = ("trend",)

    def __init__(self, evidence: Evidence) -> None:
        super().__init__(evidence)
        self._standing: tuple[Finding, Keeper] | None = None

    def check(self, final: bool, earlier: Results) -> Result:
        evidence = self.evidence
        if self._standing and _is_full(self._standing[1], evidence.holders.censuses[-1]):
            finding, _ = self._standing
            self._standing = None
            return Result(withdrawn=[finding])
        keepers = [one for one in growing(evidence) if not one.contents.is_bounded]
        keeper = max(keepers, key=lambda one: one.added_bytes(), default=None)
        if not keeper or (size := keeper.added_bytes()) < _WORTH_WATCHING:
            return Result()
        evidence.holders.request()
        first, last = keeper.censuses[0], keeper.censuses[-1]
        is_recent = last.step - evidence.first_step > _STILL_GROWING * (evidence.run.step - evidence.first_step)
        is_real = size > _LEAST_GROWTH and last.host_bytes - first.host_bytes > _LEAST_PROCESS_SHARE * size
        if not (is_recent and is_real) or len({census.passes for census in keeper.censuses}) <= _FEWEST_PASSES:
            return Result()
        # Others beside it, such as a metric's targets beside its predictions, are the same leak.
        size = sum(one.added_bytes() / one.steps for one in keepers if one.path[:-1] == keeper.path[:-1]) * keeper.steps
        growth = Growth(first.step, keeper.steps, last.time - first.time, size, size / keeper.steps, 1.0)
        if not (final or is_worth_reporting_early(growth, host_headroom())):
            return Result()
        details = [
            f"`{keeper.name}` gained {keeper.added:,} items over {last.passes - first.passes} epochs and validations"
        ]
        rank, located = evidence.run.rank, keeper.located(evidence)
        finding = leak_finding("Host memory", growth, host_headroom(), rank, "", details, {}, located)
        self._standing = finding, keeper
        return Result([finding])


def _is_full(keeper: Keeper, census: Census) -> bool:
    """It is still there, and has gained nothing over further epochs or validations."""
    contents = census.found.get(keeper.path)
    has_had_time = census.passes > keeper.censuses[-1].passes + 1
    return has_had_time and contents is not None and contents.length <= keeper.contents.length
