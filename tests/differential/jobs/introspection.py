"""The job that `differential.introspection` runs."""

import json
import os
from pathlib import Path

from differential.catalogue import job


@job()
def introspection(t):
    """Looks in the first step and after the last, as some patches come late and others do not stay."""
    from differential.introspection import inventory, questions, warning_calls

    suspects_file = os.environ.get("DIFFERENTIAL_SUSPECTS")
    inventories = t.noted["inventories"] = {}
    answers = t.noted["answers"] = {}

    def look(moment):
        if suspects_file is None:
            inventories[moment] = inventory.take()
            return
        suspects = json.loads(Path(suspects_file).read_text())[moment]
        answers[moment] = {name: questions.ask(name, aliases) for name, aliases in suspects.items()}

    yield lambda: t.step == 1 and look("in the first step")
    look("after training")
    if suspects_file is not None:
        answers["after training"] |= warning_calls.all_locations()
