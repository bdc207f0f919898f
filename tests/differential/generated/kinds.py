"""The generated jobs by name. `batches-7/loop` is seed 7 of the kind `batches` in a plain loop."""

import random
import re
import time

from differential.catalogue import BRIDGES, Case
from differential.generated import batches, counting, loaders, models, sizes, tensors
from differential.generated.plan import Plan
from differential.training import digest


def mixed(plan):
    """The order matters: batches hold the tensors, and the models' optimizer has to suit the sizes."""
    for part in (tensors, batches, sizes, models, loaders):
        if plan.chance(0.7):
            part.generate(plan)


KINDS = {
    "batches": batches.generate,
    "tensors": tensors.generate,
    "models": models.generate,
    "sizes": sizes.generate,
    "loaders": loaders.generate,
    "mixed": mixed,
}
NAME = re.compile(rf"({'|'.join(KINDS)})-(\d+)/({'|'.join(BRIDGES)})")


def train(training, kind, seed):
    from differential.generated.trainers import TRAINERS  # listed jobs should not have to import every trainer

    plan = Plan(training, random.Random(f"{kind}-{seed}"))
    KINDS[kind](plan)
    if plan.bridge != "transformers" and plan.chance(0.4):
        plan.describe("validates after each epoch")
        plan.validates = True
    training.weights = lambda: digest(plan.weights())
    training.noted["accesses"] = counting.accesses
    training.noted["culprits"] = counting.culprits
    began = time.monotonic()
    TRAINERS[training.bridge](training, plan)
    training.noted["training seconds"] = time.monotonic() - began
    assert training.step == plan.steps, f"trained {training.step} of {plan.steps} steps"


def generated_case(name):
    """None if the name is not that of a generated job."""
    match = NAME.fullmatch(name)
    if match is None:
        return None
    kind, seed, bridge = match.groups()

    def job(training):
        training.train = lambda training: train(training, kind, seed)
        yield

    job.__name__ = f"{kind}-{seed}"
    return Case(job, bridge, generated=True)


def first_seeds(count):
    """The names of that many jobs of each kind. Half are plain loops, where fkat has the most to find out."""
    bridges = ("loop", "lightning", "loop", "transformers")
    return [f"{kind}-{seed}/{bridges[seed % len(bridges)]}" for kind in KINDS for seed in range(count)]
