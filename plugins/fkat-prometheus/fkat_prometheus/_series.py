"""Every metric that is exported, and the groups in which they travel."""

from typing import NamedTuple

METRICS = {
    "fkat_run_state": ("gauge", "1 for the state that rank 0 is in, and 0 for the others."),
    "fkat_step": ("gauge", "The last completed training step."),
    "fkat_ranks": ("gauge", "The number of ranks in the job."),
    "fkat_restarts_total": ("counter", "How often the run has been started again."),
    "fkat_start_timestamp_seconds": ("gauge", "When rank 0 was last started."),
    "fkat_heartbeat_timestamp_seconds": ("gauge", "When rank 0 last gave a sign of life."),
    "fkat_last_step_timestamp_seconds": ("gauge", "When the last step ended, or the last batch of another stage."),
    "fkat_last_progress_timestamp_seconds": ("gauge", "When the job was last seen to move."),
    "fkat_last_step_duration_seconds": ("gauge", "How long the last training step took."),
    "fkat_step_duration_seconds": ("histogram", "How long training steps took."),
    "fkat_steps_total": ("counter", "Completed training steps, and batches of the other stages."),
    "fkat_phase_seconds_total": ("counter", "Time spent in each phase of training, and in each other stage."),
    "fkat_finding_timestamp_seconds": ("gauge", "When a finding of this kind was last reported."),
    "fkat_finding_rank": ("gauge", "The rank that the finding names, or else the one that reported it."),
    "fkat_finding_cost_seconds": ("gauge", "The time that the run has lost to the finding."),
    "fkat_crash_timestamp_seconds": ("gauge", "When a rank last died or hung for this cause."),
    "fkat_crash_rank": ("gauge", "The rank that died or hung."),
    "fkat_crash_step": ("gauge", "The step at which it died or hung."),
}
"""Each metric's type and help text."""

GROUPING_LABELS = ("run", "kind", "cause")
OWN_LABELS = (*GROUPING_LABELS, "job", "state", "stage", "phase", "le")


class Sample(NamedTuple):
    """One value of a metric."""

    name: str
    labels: dict[str, str]
    value: float


class Group(NamedTuple):
    """Samples that replace all earlier ones under these `labels`, from any rank. An empty group deletes them."""

    labels: dict[str, str]
    samples: list[Sample]


def unlabelled(**values: float | None) -> list[Sample]:
    """A sample without labels for each keyword whose value is a number."""
    return [Sample(name, {}, value) for name, value in values.items() if isinstance(value, int | float)]
