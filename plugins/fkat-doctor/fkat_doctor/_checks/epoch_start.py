"""epoch_start: much of the run goes to getting each epoch going."""

from fkat_core import Finding, format_seconds
from fkat_doctor._analysis.cost import saving
from fkat_doctor._analysis.waste import recurring_waste
from fkat_doctor._check import Check, Result, Results
from fkat_doctor._evidence.lines import hottest, location_fields
from fkat_doctor._evidence.user_code import SETTINGS

_LEAST_SHARE = 0.3
_FEWEST_EPOCHS, _FEWEST_STEPS_AN_EPOCH = 3, 2
_SHORTEST = 0.02  # seconds an epoch
_FOR_WORKERS_SHARE = 0.5


class EpochStart(Check):
    order = 140
    runs_on = ("trend",)

    def check(self, final: bool, earlier: Results) -> Result:
        evidence, epochs, steps = self.evidence, self.evidence.epochs, self.evidence.run.step - self.evidence.first_step
        is_judged = epochs >= _FEWEST_EPOCHS and steps >= _FEWEST_STEPS_AN_EPOCH * epochs
        if not is_judged or not (waste := recurring_waste(evidence, "epoch_start", final)):
            return Result()
        entries = evidence.time_use.cost_of("epoch_start")
        for_workers = sum(seconds for entry, seconds in entries.items() if entry.for_workers)
        are_workers = for_workers > _FOR_WORKERS_SHARE * waste.seconds
        # The first batch has to be made in any case, and so has the first epoch to start.
        waits = evidence.steps.recent["input"]
        a_batch = sum(waits) / max(len(waits), 1) * max(len(evidence.workers.pids) * are_workers, 1)
        each = (for_workers if are_workers else waste.seconds) / (epochs - 1) - a_batch
        saved = each * (epochs - 1)
        if each < _SHORTEST or saved < _LEAST_SHARE * waste.whole:
            return Result()
        line = hottest(waste.lines)[0]
        if not are_workers:
            cause, advice = "", "Do this work once before training, or on another thread while the epoch before runs"
            line = line or evidence.user_code.setting(SETTINGS["epoch_start"])
        elif evidence.workers.started < epochs:
            cause = ", waiting for its first batch"
            advice = "Do the dataset's setup once, or make one epoch of several passes over the data"
            line = hottest(evidence.workers.between(evidence.began, float("inf")).lines)[0] or line
        else:
            cause, setting = (
                ", as its DataLoader workers start anew",
                evidence.trainer.loader_setting("persistent_workers"),
            )
            advice = f"Set {setting}=True, and make the DataLoader only once"
            in_validation = sum(seconds for entry, seconds in entries.items() if entry.part == "validation")
            other = r"(?i)train" if in_validation > waste.seconds / 2 else r"(?i)val|test"
            line = evidence.user_code.setting(SETTINGS["epoch_start"], rather_not=other) or line
        finding = Finding(
            "epoch_start",
            f"Each epoch takes {format_seconds(waste.seconds / (epochs - 1))} to get going{cause} "
            f"({waste.share:.0%} of the training time).",
            evidence.run.rank,
            phase="input" if are_workers else None,
            advice=f"{advice}. {saving(saved, waste.whole)}",
            evidence=[f"There were {epochs:,} epochs of about {steps // epochs:,} steps", *waste.details("that time")],
            cost=saved,
            key="epoch_start",
            **location_fields(line),
        )
        return Result([finding])
