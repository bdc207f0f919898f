"""One stage's running totals, and the rates that follow from them."""

from typing import NamedTuple

import attrs

from fkat_core import Stage
from fkat_flops._gpt import Gpt


class Work(NamedTuple):
    """An amount of data, in each of the units that FLOPs can be reckoned from."""

    batches: float = 0
    samples: float = 0
    tokens: float = 0
    token_pairs: float = 0
    """The sum of the sequences' squared lengths, on which the cost of attention depends."""

    def since(self, earlier: "Work") -> "Work":
        return Work(*(now - then for now, then in zip(self, earlier, strict=True)))

    def plus(self, other: "Work") -> "Work":
        return Work(*(own + others for own, others in zip(self, other, strict=True)))

    def scaled(self, multiplier: float, divisor: float) -> "Work":
        return Work(*(amount * multiplier / divisor for amount in self))


class Reading(NamedTuple):
    """A meter's totals at one moment."""

    work: Work = Work()
    timed_batches: int = 0
    """The batches of steps that ran at their usual speed."""
    timed_seconds: float = 0.0


@attrs.frozen
class Traced:
    """The FLOPs that were counted for some work."""

    flops: int
    work: Work

    def scaled_to(self, work: Work) -> float:
        """The FLOPs of other work, in proportion to the finest unit that both have."""
        if self.work.tokens and work.tokens:
            return self.flops * work.tokens / self.work.tokens
        if self.work.samples and work.samples:
            return self.flops * work.samples / self.work.samples
        return self.flops * work.batches / self.work.batches


@attrs.define
class Meter:
    """Adds up one stage's work and time, and knows how many FLOPs its work takes."""

    stage: Stage
    model_parallel: int
    totals: tuple[float, float, float, float] = (0, 0, 0, 0)
    """Work's fields. The training thread replaces the tuple whole, so other threads need no lock."""
    timed_batches: int = 0
    timed_seconds: float = 0.0
    is_warm: bool = False
    traced: Traced | None = None
    last_count: Traced | None = None
    """The last window's count, or None if it found no products or the formula replaced it. Rates follow `traced`."""
    gpt: Gpt | None = None
    peak: float | None = None
    at_start: Reading = attrs.Factory(Reading)
    at_last_report: Reading = attrs.Factory(Reading)

    def read(self) -> Reading:
        return Reading(Work(*self.totals), self.timed_batches, self.timed_seconds)

    def name(self, group: str, metric: str) -> str:
        return f"{group}/{metric}" if self.stage == "train" else f"{group}/{self.stage}/{metric}"

    def by_formula(self, work: Work) -> float:
        """This rank's FLOPs for the work by the GPT formula, or 0 if there is no formula or there are no tokens."""
        if self.gpt is None:
            return 0
        tokens = work.tokens
        pairs = work.token_pairs
        if not tokens:
            tokens = work.samples * self.gpt.sequence_length
            pairs = work.samples * self.gpt.sequence_length**2
        return self.gpt.flops(tokens, pairs, training=self.stage == "train") / self.model_parallel

    def metrics(self, earlier: Reading, now: Reading) -> dict[str, float]:
        """Totals so far and rates in between. What is not known is left out."""
        found = {
            self.name("throughput", "samples"): now.work.samples,
            self.name("throughput", "tokens"): now.work.tokens,
        }
        found |= self._rates(earlier, now)
        return {name: value for name, value in found.items() if value}

    def _rates(self, earlier: Reading, now: Reading) -> dict[str, float]:
        work = now.work.since(earlier.work)
        seconds = now.timed_seconds - earlier.timed_seconds
        if not work.batches or seconds <= 0:
            return {}
        batch_rate = (now.timed_batches - earlier.timed_batches) / seconds
        per_second = batch_rate / work.batches  # so the batches that were not timed set no rate
        formula = self.by_formula(work)
        flops = self.traced.scaled_to(work) if self.traced else formula
        rates = {
            self.name("throughput", "batches_per_second"): batch_rate,
            self.name("throughput", "samples_per_second"): work.samples * per_second,
            self.name("throughput", "tokens_per_second"): work.tokens * per_second,
            self.name("flops", "per_second"): flops * per_second,
        }
        if self.peak and flops:
            rates |= {
                self.name("flops", "mfu"): flops * per_second / self.peak,
                self.name("flops", "formula_mfu"): formula * per_second / self.peak,
                self.name("flops", "best_batches_per_second"): self.peak * work.batches / flops,
            }
        return rates
