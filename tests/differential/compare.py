"""What counts as a difference."""

import collections
import difflib
import textwrap

from differential.catalogue import cases

MEMORY_BYTES, MEMORY_SHARE = 50e6, 0.03
SECONDS, SECONDS_SHARE = 1, 0.1
DEVICE_BYTES = 1e6  # room for the flags and sums that monitors keep there


def enough_steps(observed, folder):
    """At least 14, and enough for every default window of the plugins that are installed."""
    outcome = observed.run(cases()["ordinary/loop"], 100, folder)
    assert outcome.statuses == [0], outcome.stderr
    return max([14, *(step + 3 for step in outcome.profiled)])


def extra_memory(plain, observed):
    """The bytes added to each rank's peak."""
    return {rank: observed.states[rank]["peak"] - plain.states[rank]["peak"] for rank in both(plain, observed)}


def both(plain, observed):
    return sorted(plain.states.keys() & observed.states.keys())


def differences(case, plain, observed):
    """A description of each kind of harm that was done. A job that is broken or went unobserved counts too."""
    if plain.statuses != [case.status] * case.ranks or not plain.states or plain.summary:
        return {"the job itself": f"exit status {plain.statuses} without fkat\n{plain.stderr[-600:]}"}
    found = {}

    def check(kind, without, with_fkat):
        if isinstance(without, dict):
            without, with_fkat = changed(without, with_fkat), changed(with_fkat, without)
        if without != with_fkat:
            found[kind] = f"{without} without fkat, {with_fkat} with it"

    def changed(one, other):
        return {key: value for key, value in one.items() if other.get(key) != value}

    check("exit status", plain.statuses, observed.statuses)
    check("ranks that ended", list(plain.states), list(observed.states))
    check("files", plain.files, observed.files)
    check("processes left", plain.processes, observed.processes)
    for rank in both(plain, observed):
        for kind in ("weights", "random streams", "compilation"):
            check(kind, plain.states[rank][kind], observed.states[rank][kind])
        without, with_fkat = (outcome.states[rank]["device peak"] for outcome in (plain, observed))
        if with_fkat > without + DEVICE_BYTES:
            found["peak device memory"] = f"{(with_fkat - without) / 1e6:.1f} MB more than {without / 1e6:.1f} MB"
    for rank, extra in extra_memory(plain, observed).items():
        if extra > max(MEMORY_BYTES, MEMORY_SHARE * plain.states[rank]["peak"]):
            found["peak memory"] = f"{extra / 1e6:.0f} MB more than {plain.states[rank]['peak'] / 1e6:.0f} MB"
    if plain.stdout != observed.stdout:
        lines = ("\n".join(outcome.stdout).splitlines() for outcome in (plain, observed))
        found["output"] = "\n".join(line[:300] for line in list(difflib.unified_diff(*lines, n=0, lineterm=""))[2:14])

    summary = observed.summary or {"steps": 0, "plugin_errors": []}
    # A job that fails does so within its last step.
    completed = min(state["step"] for state in plain.states.values()) - (case.status != 0)
    if (summary["steps"] or 0) < max(completed, 1):
        found["observation"] = f"{summary['steps']} of {completed} steps were recorded"
    if summary["plugin_errors"]:
        found["plugin errors"] = str(summary["plugin_errors"])[:1500]
    if case.generated and observed.states:
        if accesses := changed_accesses(plain.states["0"], observed.states["0"]):
            found["accesses"] = textwrap.indent("\n".join(["", *accesses]), "    ")
        if (summary["steps"] or 0) > completed:
            found["observation"] = f"{summary['steps']} steps were recorded, of only {completed}"
    return found


def changed_accesses(plain, observed):
    """A line for each method of a generated job that ran more often or less often, given the job's two states."""
    without = collections.Counter(plain.get("accesses"))
    with_fkat = collections.Counter(observed.get("accesses"))
    lines = []
    for access in sorted(without.keys() | with_fkat.keys()):
        if without[access] != with_fkat[access]:
            culprits = ", ".join(observed.get("culprits", {}).get(access, ["no line of fkat"]))
            lines.append(f"{access}: {without[access]} without fkat, {with_fkat[access]} with it, under {culprits}")
    return lines


def slowdown(plain, observed):
    """As `differences`, for the training time of a generated job. Only a benchmark should judge that."""
    without, with_fkat = (outcome.states.get("0", {}).get("training seconds") for outcome in (plain, observed))
    if None in (without, with_fkat) or with_fkat <= without * (1 + SECONDS_SHARE) + SECONDS:
        return {}
    return {"training time": f"{without:.1f} s without fkat, {with_fkat:.1f} s with it"}


def explain(case, plain, found):
    """The differences as text, with what a generated job was made of and how to run it again."""
    lines = [f"{kind}{' (documented)' * (kind in case.documented)}: {text}" for kind, text in found.items()]
    if found and case.generated:
        lines += ["generated:", textwrap.indent(plain.stdout[0].rstrip(), "    ")]
        lines.append(f"to run it again: .venv/bin/python tests/benchmarks/bench_differential.py {case.name}")
    return "\n".join(lines)
