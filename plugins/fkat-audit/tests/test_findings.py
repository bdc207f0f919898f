"""Each job of `jobs/` gets its one finding, or none."""

import ast
from pathlib import Path

import pytest

JOBS = Path(__file__).with_name("jobs")
PLUGINS = "audit,loop"


def jobs_in(name):
    tree = ast.parse((JOBS / name).read_text())
    functions = [node for node in tree.body if isinstance(node, ast.FunctionDef)]
    called = {node.func.id for node in ast.walk(tree) if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)}
    return [pytest.param(node, id=node.name) for node in functions if node.name not in called]


def check(summary, name, function):
    assert (summary["plugin_errors"], summary["warnings"]) == ([], [])
    assert summary["batches"]["train"] or summary["steps"] or function.name == "no_step"
    if not (expected := ast.get_docstring(function)):
        assert summary["findings"] == []
        return None
    kind, _, words = expected.partition(": ")
    (finding,) = summary["findings"]
    assert (finding["kind"], words in finding["message"]) == (kind, True), finding["message"]
    lines = (JOBS / name).read_text().splitlines()
    culprits = [
        number for number in range(function.lineno, function.end_lineno + 1) if "# culprit" in lines[number - 1]
    ]
    assert finding["location"] == (f"{JOBS / name}:{culprits[0]}" if culprits else None)
    assert finding["step"] >= 1
    assert finding["advice"]
    return finding


@pytest.mark.parametrize("function", jobs_in("faulty.py"))
def test_a_fault_is_found_at_its_line(jobs, function):
    job = jobs.run(JOBS / "faulty.py", function.name, FKAT_PLUGINS=PLUGINS)
    finding = check(jobs.summary(), "faulty.py", function)
    assert finding["rank"] == 0
    assert job.stderr.count(finding["message"]) == 1


@pytest.mark.parametrize("function", jobs_in("healthy.py"))
def test_a_healthy_job_has_no_finding(jobs, function):
    jobs.run(JOBS / "healthy.py", function.name, FKAT_PLUGINS=PLUGINS)
    check(jobs.summary(), "healthy.py", function)


@pytest.mark.parametrize("function", jobs_in("on_ranks.py"))
def test_ranks_are_compared(jobs, function):
    jobs.run_ranks(2, JOBS / "on_ranks.py", function.name, FKAT_PLUGINS=PLUGINS)
    if finding := check(jobs.summary(), "on_ranks.py", function):
        assert finding["rank"] == 1 or function.name == "fault_on_every_rank"


@pytest.mark.parametrize("function", jobs_in("trainers.py"))
def test_it_works_under_every_bridge(jobs, function):
    jobs.run(JOBS / "trainers.py", function.name, FKAT_PLUGINS=f"{PLUGINS},transformers")
    check(jobs.summary(), "trainers.py", function)


def test_each_trial_gets_its_own_finding(jobs):
    script = """
        import torch, fkat_core
        with fkat_core.Run() as run:
            for _ in range(2):
                model = torch.nn.Linear(4, 1)
                optimizer = torch.optim.SGD(model.parameters(), 0.001)
                run.start_trial()
                for batch in run.steps(torch.randn(30, 8, 4)):
                    model(batch).square().mean().backward()
                    optimizer.step()
    """
    jobs.run(script, FKAT_PLUGINS=PLUGINS)
    found = [(one["kind"], one["trial"]) for one in jobs.summary()["findings"]]
    assert found == [("gradients_not_cleared", 1), ("gradients_not_cleared", 2)]
