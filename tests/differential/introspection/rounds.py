"""Runs the job `introspection` on both sides, and compares the answers."""

import collections
import json
import textwrap

from differential.compare import differences
from differential.introspection.inventory import replaced


def introspect(case, sides, steps, folder, fresh=False, **settings):
    """The two outcomes of the first round, and the differences of both rounds. `settings` are for fkat's side."""

    def run_both(place, **env):
        plain = sides[0].run(case, steps, place, fresh, **env)
        return plain, sides[1].run(case, steps, place, fresh, **env, **settings)

    plain, observed = run_both(folder / "inventories")
    found = differences(case, plain, observed)
    if "the job itself" in found or "exit status" in found:
        return plain, observed, found

    without, with_fkat = (outcome.states["0"]["inventories"] for outcome in (plain, observed))
    suspects = {moment: replaced(without[moment], with_fkat[moment]) for moment in without}
    suspects_file = folder / "suspects.json"
    suspects_file.write_text(json.dumps(suspects))

    questioned = run_both(folder / "questions", DIFFERENTIAL_SUSPECTS=suspects_file)
    for outcome in questioned:
        assert outcome.statuses == [0], outcome.stderr[-3000:]
    found |= changed_answers(*(outcome.states["0"]["answers"] for outcome in questioned))
    return plain, observed, found


def changed_answers(plain, observed):
    """For each question that got another answer, the subjects and both answers."""
    lines = collections.defaultdict(dict)
    for moment, subjects in plain.items():
        for subject, answers in subjects.items():
            other_answers = observed[moment][subject]
            for question in answers | other_answers:
                without = answers.get(question)
                with_fkat = other_answers.get(question)
                if without != with_fkat:
                    line = f"{subject} ({moment}): {without!s:.200} without fkat, {with_fkat!s:.200} with it"
                    lines[question].setdefault(subject, line)
    return {question: textwrap.indent("\n".join(["", *found.values()]), "    ") for question, found in lines.items()}
