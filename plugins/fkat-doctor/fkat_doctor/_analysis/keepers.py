"""Which of the user's variables keeps more from one census to the next."""

from itertools import pairwise
from typing import NamedTuple

from fkat_core import Frame
from fkat_doctor._evidence.collector import Evidence
from fkat_doctor._evidence.holders import Census, Contents
from fkat_torch.objects import Path, expression

_LEAST_SHARE = 0.3  # of the growth, that a container must account for
_STEPS_OF_GRAPH = 2.5  # that a tensor's graph must span


class Keeper(NamedTuple):
    path: Path
    contents: Contents
    censuses: list[Census]
    """Those over which it has grown."""
    line: Frame | None = None

    @property
    def name(self) -> str:
        return expression(self.path)

    @property
    def steps(self) -> int:
        return self.censuses[-1].step - self.censuses[0].step

    @property
    def added(self) -> int:
        return self.contents.length - self._before.length

    def added_bytes(self, on_device: bool = False) -> float:
        return self.contents.on_device - self._before.on_device if on_device else self.contents.size - self._before.size

    @property
    def sentence(self) -> str:
        if self.contents.keeps_graph:
            return f"The variable `{self.name}` keeps each step's graph."
        return f"The variable `{self.name}` keeps it, in {self.contents.length:,} items so far."

    @property
    def advice(self) -> str:
        if self.contents.keeps_graph:
            return f"Put .item() or .detach() on what goes into `{self.name}`, and evaluate under torch.no_grad()."
        return f"Empty `{self.name}` once it has been used, as a metric's reset() does, or keep less in it."

    def located(self, evidence: Evidence) -> "Keeper":
        return self._replace(line=evidence.user_code.line_that_adds_to(self.path))

    @property
    def _before(self) -> Contents:
        return self.censuses[0].found.get(self.path, Contents(0))


def growing(evidence: Evidence) -> list[Keeper]:
    """All that have grown between the last two censuses, with those before them in which they grew too."""
    censuses, found = evidence.holders.censuses, []
    for path, contents in censuses[-1].found.items() if len(censuses) > 1 else ():
        lengths = [census.found.get(path, Contents(0)).length for census in reversed(censuses)]
        rises = next((index for index, (later, one) in enumerate(pairwise(lengths)) if later <= one), len(lengths) - 1)
        if rises or _spans_steps(contents, censuses):
            found.append(Keeper(path, contents, censuses[-max(rises, 1) - 1 :]))
    return found


def keeper_of(evidence: Evidence, per_step: float, on_device: bool = False) -> Keeper | None:
    """The one that accounts for this growth in bytes or, failing that, one with graphs, whose size cannot be told."""
    keepers, censuses = growing(evidence), evidence.holders.censuses
    large = [one for one in keepers if one.added_bytes(on_device) > _LEAST_SHARE * per_step * one.steps]
    graphs = [
        one
        for one in keepers
        if one.contents.keeps_graph and (_spans_steps(one.contents, censuses) or not one.contents.is_tensor)
    ]
    best = max(large, key=lambda one: one.added_bytes(on_device) / one.steps, default=next(iter(graphs), None))
    return best and best.located(evidence)


def _spans_steps(contents: Contents, censuses: list[Census]) -> bool:
    first, last = censuses[0], censuses[-1]
    a_step = (last.operations - first.operations) / (last.step - first.step)
    return contents.is_tensor and contents.keeps_graph and contents.length > _STEPS_OF_GRAPH * a_step > 0
