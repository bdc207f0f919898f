"""validation_bound: much of the run goes to evaluating."""

from fkat_core import Finding, Frame, format_seconds
from fkat_doctor._analysis.cost import saving
from fkat_doctor._analysis.waste import every, recurring_waste
from fkat_doctor._check import Check, Result, Results
from fkat_doctor._evidence.collector import Evidence
from fkat_doctor._evidence.lines import hottest, location_fields
from fkat_doctor._evidence.user_code import SETTINGS, is_own

_LEAST_SHARE = 0.4
_LEAST_SHARE_IF_RARE = 0.55  # as once an epoch, or only a few times in all
_FEW = 4
_ONCE_AN_EPOCH = 0.6  # of an epoch's steps, between two validations


class ValidationBound(Check):
    order = 120
    needs = ("validation_slowdown",)
    runs_on = ("trend",)

    def check(self, final: bool, earlier: Results) -> Result:
        evidence = self.evidence
        if earlier["validation_slowdown"].findings or not (waste := recurring_waste(evidence, "validation", final)):
            return Result()
        epoch = (evidence.run.step - evidence.first_step) / max(evidence.epochs, 1)
        is_by_epoch = evidence.epochs > 2 and waste.period > _ONCE_AN_EPOCH * epoch
        is_rare = is_by_epoch or evidence.time_use.occasions("validation") <= _FEW
        if waste.share < (_LEAST_SHARE_IF_RARE if is_rare else _LEAST_SHARE):
            return Result()
        each = waste.seconds * waste.period / max(evidence.run.step - evidence.first_step, 1)
        takes = f"{waste.share:.0%} of the training time: {format_seconds(each)} {every(waste.period)}"
        period = waste.affordable_period(waste.period if is_by_epoch else 1)
        if evidence.trainer.style == "TrainingArguments":
            advice = f'Set eval_strategy="steps" and eval_steps={period}'
        elif evidence.trainer.style and is_by_epoch:
            advice = f"Set check_val_every_n_epoch={round(period / epoch)}"
        elif evidence.trainer.style:
            advice = (
                f"Set val_check_interval={period * evidence.trainer.batches_a_step} and check_val_every_n_epoch=None"
            )
        else:
            advice = f"Validate {every(period)}"
        finding = Finding(
            "validation_bound",
            f"Validation takes {takes}.",
            evidence.run.rank,
            advice=f"{advice}. {saving(waste.saved_at(period), waste.whole)} Or validate on fewer samples.",
            evidence=waste.details("the validation at your lines"),
            cost=waste.saved_at(period),
            key="validation_bound",
            **location_fields(_line(evidence) or hottest(waste.lines)[0]),
        )
        return Result([finding])


def _line(evidence: Evidence) -> Frame | None:
    """The one that decides how often."""
    if evidence.trainer.style:
        return evidence.user_code.setting(SETTINGS["validation"])
    line = evidence.time_use.called_from("validation")
    return line if line and is_own(line.file) else None
