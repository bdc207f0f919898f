"""The quick part of tests/differential: unusual jobs end the same with every plugin on as without fkat."""

import collections
import contextlib
import functools

import pytest
import torch

from differential import harmful
from differential.catalogue import BRIDGES, cases
from differential.compare import differences, enough_steps, explain
from differential.generated.kinds import generated_case
from differential.introspection import inventory, questions
from differential.introspection.rounds import introspect
from differential.sides import Side

CAUGHT_AS = {
    "last bit": "weights",
    "python stream": "random streams",
    "numpy stream": "random streams",
    "torch stream": "random streams",
    "exit status": "exit status",
    "print": "output",
    "new file": "files",
    "changed file": "files",
    "memory": "peak memory",
    "compilation": "compilation",
    "process": "processes left",
    "error": "plugin errors",
}

GENERATED = (
    *("batches-0/loop", "batches-1/lightning", "batches-3/transformers"),
    *("tensors-0/loop", "tensors-1/lightning"),
    *("models-0/loop", "models-1/lightning", "models-3/transformers"),
    *("sizes-4/loop", "sizes-10/loop"),
    *("loaders-0/loop", "loaders-1/lightning"),
)


@pytest.fixture(scope="module")
def sides(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sides")
    with contextlib.closing(Side(folder, observed=False)) as plain, contextlib.closing(Side(folder, True)) as observed:
        yield plain, observed


@pytest.fixture(scope="module")
def steps(sides, tmp_path_factory):
    return enough_steps(sides[1], tmp_path_factory.mktemp("windows"))


@pytest.fixture(scope="module")
def ordinary(sides, tmp_path_factory):
    return sides[0].run(cases()["ordinary/loop"], 14, tmp_path_factory.mktemp("ordinary"))


@pytest.mark.parametrize("case", [case for case in cases().values() if case.quick], ids=lambda case: case.name)
def test_a_job_ends_the_same_with_fkat(sides, steps, case, tmp_path):
    plain, observed = (side.run(case, steps, tmp_path) for side in sides)
    assert differences(case, plain, observed) == {}, observed.stderr[-3000:]


@pytest.mark.parametrize("name", GENERATED)
def test_a_generated_job_ends_the_same_with_fkat(sides, steps, name, tmp_path):
    case = generated_case(name)
    plain, observed = (side.run(case, steps, tmp_path) for side in sides)
    found = differences(case, plain, observed)
    assert not found, explain(case, plain, found)


def test_no_patched_function_can_be_told_from_the_original(sides, steps, tmp_path):
    case = cases()["introspection/loop"]
    plain, _, found = introspect(case, sides, steps, tmp_path)
    assert not found, explain(case, plain, found)


def test_a_call_of_the_jobs_own_method_is_caught(sides, tmp_path):
    case = generated_case("loaders-1/lightning")
    plugin = {"FKAT_PLUGINS": "curious", "FKAT_LOCAL_PLUGINS": f"curious={harmful.__file__}:Curious"}
    found = differences(case, sides[0].run(case, 14, tmp_path), sides[1].run(case, 14, tmp_path, **plugin))
    assert "loader.__repr__: 0 without fkat, 14 with it" in found["accesses"]


def test_an_ordinary_wrapper_is_found_and_told_from_the_original(monkeypatch):
    name = "torch.autograd:backward"
    original = torch.autograd.backward
    before = inventory.take()
    answers = questions.ask(name, aliases=[])

    monkeypatch.setattr(torch.autograd, "backward", functools.wraps(original)(lambda *given: original(*given)))

    assert list(inventory.replaced(before, inventory.take())) == [name]
    changed = {question for question, answer in questions.ask(name, aliases=[]).items() if answer != answers[question]}
    assert changed >= {"__code__", "getfullargspec", "has __wrapped__", "__defaults__", "warns at"}


@pytest.mark.parametrize("harm", harmful.HARMS)
def test_each_kind_of_harm_is_caught(sides, ordinary, harm, tmp_path):
    case = cases()["ordinary/loop"]
    plugin = {"FKAT_PLUGINS": "harmful", "FKAT_LOCAL_PLUGINS": f"harmful={harmful.__file__}:Harmful"}
    linger = {"linger": 1} if harm == "process" else {}
    # After the last step, where one harm does not cause the others.
    observed = sides[1].run(case, 14, tmp_path, HARM=harm, HARM_STEP=14, **linger, **plugin)
    found = differences(case, ordinary, observed)
    assert CAUGHT_AS[harm] in found
    # An early exit also loses output, and a compiler also takes memory.
    assert harm in ("exit status", "compilation") or len(found) == 1, found


def test_a_job_that_fkat_did_not_see_is_caught(ordinary):
    assert list(differences(cases()["ordinary/loop"], ordinary, ordinary)) == ["observation"]


def test_a_job_that_fails_by_itself_is_caught(ordinary):
    assert list(differences(cases()["raises/loop"], ordinary, ordinary)) == ["the job itself"]


def test_the_jobs_are_spread_over_the_bridges():
    for chosen, least in ((cases().values(), 60), ([case for case in cases().values() if case.quick], 5)):
        counts = collections.Counter(case.bridge for case in chosen)
        assert min(counts[bridge] for bridge in BRIDGES) >= least
