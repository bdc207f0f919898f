"""checkpoint_bound: much of the run goes to saving."""

from fkat_core import Finding, format_seconds
from fkat_doctor._analysis.cost import saving
from fkat_doctor._analysis.waste import every, recurring_waste
from fkat_doctor._check import Check, Result, Results
from fkat_doctor._evidence.lines import hottest, location_fields
from fkat_doctor._evidence.user_code import SETTINGS

_LEAST_SHARE = 0.3

_ADVICE = {
    "Trainer": "Set ModelCheckpoint(every_n_train_steps={period})",
    "TrainingArguments": 'Set save_strategy="steps" and save_steps={period}',
    None: "Save every {period} steps",
}


class CheckpointBound(Check):
    order = 130
    needs = ("slow_checkpoint",)
    runs_on = ("trend",)

    def check(self, final: bool, earlier: Results) -> Result:
        evidence, waste = self.evidence, recurring_waste(self.evidence, "checkpoint", final)
        if waste:  # one that took far longer than the others is a finding of its own
            waste = waste._replace(seconds=waste.seconds - earlier["slow_checkpoint"].seconds_explained)
        if not waste or waste.share < _LEAST_SHARE:
            return Result()
        period, line = waste.affordable_period(), hottest(waste.lines)[0]
        if evidence.trainer.style and sum(waste.lines.values()) < waste.seconds / 2:
            line = evidence.user_code.setting(SETTINGS["checkpoint"]) or line
        each = waste.seconds * waste.period / max(evidence.run.step - evidence.first_step, 1)
        finding = Finding(
            "checkpoint_bound",
            f"Checkpoints take {waste.share:.0%} of the training time: {format_seconds(each)} {every(waste.period)}.",
            evidence.run.rank,
            phase="checkpoint",
            advice=f"{_ADVICE[evidence.trainer.style].format(period=period)}. "
            f"{saving(waste.saved_at(period), waste.whole)} Or save in the background.",
            evidence=waste.details("the saving at your lines"),
            cost=waste.saved_at(period),
            key="checkpoint_bound",
            **location_fields(line),
        )
        return Result([finding])
