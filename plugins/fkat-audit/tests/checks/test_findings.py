"""Each job of `jobs/` gets its one finding, or none.

The checks are tested on the evidence that each job once left, which is in `recordings/`. The looks that gather
evidence are tested by the jobs of LIVE. With RECORDINGS=live all jobs run, and RECORDINGS=renew also stores them.
"""

import ast
import json
import os
import shutil
import signal
import zlib
from pathlib import Path
from typing import NamedTuple

import attrs
import pytest

from fkat_audit._judge import judge_evidence
from fkat_audit._storage import stored_trainings
from fkat_core import RunFolder, diagnose

JOBS = Path(__file__).parents[1] / "jobs"
RECORDINGS = Path(__file__).parents[1] / "recordings"
MODE = os.environ.get("RECORDINGS")
PLUGINS = "audit,loop"
LIVE = {
    "layers_in_a_plain_list",
    "backbone_unfrozen_and_not_added",
    "encoder_is_never_given_to_the_optimizer",
    "adapter_before_a_loaded_network",
    "detached_features",
    "updates_lost_in_bfloat16",
    "schedule_that_ends_too_soon",
    "no_zero_grad",
    "eval_mode_after_validation",
    "stray_eval_before_training",
    "baseline_measured_by_a_function",
    "baseline_measured_on_a_loader",
    "seeded_in_each_epoch",
    "head_is_made_before_its_separate_backbone",
    "dropout_is_off_for_rollouts_and_training",
    "gan_whose_generator_steps_seldom",
    "order_that_is_meant",
    "sparse_embeddings",
    "scripted_model",
    "wrapper_is_bypassed",
    "stream_is_not_split_under_fsdp",
    "fault_on_every_rank",
    "fault_on_the_last_rank",
    "only_the_last_rank_never_clears",
    "local_sgd",
    "first_averaged_after_many_steps",
    "replicas_are_only_pulled_towards_their_mean",
    "tensor_parallel",
    "lightning_optimizes_by_hand",
    "lightning_with_workers",
    "pretrained_model_stays_in_eval_and_the_trainer_cures_that",
    "steps_with_phases_marked_by_hand",
    "softmax_function_before_cross_entropy",
    "target_broadcasts_in_a_loss_by_hand",
    "lightning_gives_probabilities_to_cross_entropy",
    "trainer_warms_up_for_longer_than_it_runs",
    "rate_kills_the_relus",
    "inputs_are_scaled_twice",
    "evaluated_in_train_mode",
    "reloaded_copy_is_tested_in_train_mode",
    "teacher_in_train_mode_is_reloaded_now_and_then",
    "functional_dropout_ignores_eval",
    "labels_come_from_the_model_in_each_step",
    "one_cycle_counts_samples",
    "loss_is_raised_to_unlearn",
    "foreground_is_too_rare_for_a_sample",
    "ranking_has_its_positive_first",
    "first_tower_has_an_unused_head",
    "linear_layers_side_by_side",
    "batch_norm_is_recalibrated_by_hand",
}


class Case(NamedTuple):
    file: str
    name: str
    first_line: int
    lines: list[str]
    expected: str | None
    """The kind of its finding, and words of the message."""

    @property
    def recording(self):
        return RECORDINGS / f"{self.name}.json"

    @property
    def checksum(self):
        return zlib.crc32("\n".join(self.lines).encode())


def cases_in(file):
    text = (JOBS / file).read_text()
    tree = ast.parse(text)
    called = {node.func.id for node in ast.walk(tree) if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)}
    for node in tree.body:
        if isinstance(node, ast.FunctionDef) and node.name not in called:
            lines = text.splitlines()[node.lineno - 1 : node.end_lineno]
            yield Case(file, node.name, node.lineno, lines, ast.get_docstring(node))


FILES = ("faulty.py", "healthy.py", "learning.py", "on_ranks.py", "trainers.py")
CASES = {case.name: case for file in FILES for case in cases_in(file)}


def check(findings, case, first_line):
    """`first_line` is where the job's function began when it ran."""
    if not case.expected:
        assert findings == []
        return
    kind, _, words = case.expected.partition(": ")
    (finding,) = findings
    assert (finding["kind"], words in finding["message"]) == (kind, True), finding["message"]
    culprits = [(number, line) for number, line in enumerate(case.lines, first_line) if "# culprit" in line]
    places = [(f"{case.file}:{number}", line.strip()) for number, line in culprits]
    assert [(finding["location"], finding["source"])] == (places or [(None, None)])
    assert finding["rank"] == (case.file == "on_ranks.py" and case.name != "fault_on_every_rank")
    assert finding["step"] >= 1
    assert finding["advice"]


def run_live(jobs, case):
    """Returns what rank 0 has printed. It runs a copy, so that the lines' paths are those of no machine."""
    shutil.copytree(JOBS, jobs.folder, dirs_exist_ok=True)
    script = jobs.folder / case.file
    if case.file == "on_ranks.py":
        return jobs.run_ranks(2, script, case.name, FKAT_PLUGINS=PLUGINS)[0].stderr
    plugins = f"{PLUGINS},transformers" if case.file == "trainers.py" else PLUGINS
    return jobs.run(script, case.name, FKAT_PLUGINS=plugins).stderr


@pytest.mark.parametrize("name", CASES if MODE else sorted(LIVE))
def test_a_live_job_gets_its_finding(jobs, name):
    case = CASES[name]
    printed = run_live(jobs, case)
    summary = jobs.summary()
    if MODE == "renew":
        evidence = [process.evidence("audit") for process in RunFolder(jobs.run_folder).ranks.values()]
        recording = {"checksum": case.checksum, "first_line": case.first_line, "ranks": evidence}
        case.recording.write_text(json.dumps(recording, separators=(",", ":")) + "\n")
    assert (summary["plugin_errors"], summary["warnings"]) == ([], [])
    assert [part for part in summary["left_out"] if "failed" in part["message"]] == []
    assert summary["batches"]["train"] or summary["steps"] or name == "no_step"
    check(summary["findings"], case, case.first_line)
    assert diagnose(jobs.run_folder) == summary["findings"]
    assert all(printed.count(finding["message"]) == 1 for finding in summary["findings"])
    assert "withdrawn" not in printed or name == "backbone_joins_the_optimizer_late"


@pytest.mark.parametrize("name", CASES)
def test_a_recorded_job_gets_its_finding(name):
    case = CASES[name]
    recording = json.loads(case.recording.read_text())
    assert recording["checksum"] == case.checksum, "the job has changed: run this file with RECORDINGS=renew"
    assert all(recording["ranks"])
    findings = [
        finding for rank, evidence in enumerate(recording["ranks"]) for finding in judge_evidence(evidence, rank)
    ]
    check(list(map(attrs.asdict, findings)), case, recording["first_line"])


def test_replicas_that_may_yet_be_averaged_are_reported_only_once_the_run_is_over():
    evidence = json.loads(CASES["wrapper_is_forgotten_and_the_loss_is_averaged"].recording.read_text())["ranks"][0]
    evidence["training 1"]["groups"][0]["is_over"] = False
    assert judge_evidence(evidence, rank=0, is_over=False) == []
    assert [finding.kind for finding in judge_evidence(evidence, rank=0, is_over=True)] == ["replicas_diverged"]


def test_each_trial_gets_its_own_finding_though_only_the_last_keep_their_evidence(jobs):
    script = (JOBS / "six_trials.py").read_text()
    jobs.run(script, FKAT_PLUGINS=PLUGINS)
    for findings in (jobs.summary()["findings"], diagnose(jobs.run_folder)):
        found = [(finding["kind"], finding["trial"]) for finding in findings]
        assert found == [("gradients_not_cleared", trial) for trial in range(1, 7)]


def test_a_trial_looks_at_its_own_weights_and_not_at_those_of_all_before_it(jobs):
    shutil.copytree(JOBS, jobs.folder, dirs_exist_ok=True)
    jobs.run(jobs.folder / "keeps_its_optimizers.py", FKAT_PLUGINS=PLUGINS)
    process = RunFolder(jobs.run_folder).ranks[0]
    last = stored_trainings(process.evidence("audit"))[-1]
    assert (last.trial, len(last.parameters.optimizers), len(last.parameters.parameters)) == (6, 1, 2)
    assert jobs.summary()["findings"] == []


def test_a_finding_is_withdrawn_once_the_weights_learn_and_a_killed_run_keeps_its_evidence(jobs):
    shutil.copytree(JOBS, jobs.folder, dirs_exist_ok=True)
    job = jobs.start(jobs.folder / "mends_itself.py", FKAT_PLUGINS=PLUGINS)
    found = jobs.wait_for(lambda summary: summary["findings"])["findings"]
    assert [finding["kind"] for finding in found] == ["untrained_parameters"]
    (jobs.folder / "mend").touch()
    jobs.wait_for(lambda summary: [finding["kind"] for finding in summary["findings"]] == ["wrong_mode"])
    job.signal(signal.SIGKILL)
    job.wait(-signal.SIGKILL)
    assert "withdrawn: 2 parameters get gradients" in job.stderr
    judged = jobs.fkat("diagnose", "--json", PYTHONPROFILEIMPORTTIME=1)
    assert [finding["kind"] for finding in json.loads(judged.stdout)] == ["wrong_mode"]
    assert " torch\n" not in judged.stderr
