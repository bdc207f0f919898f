"""Loaders, samplers and datasets that count what is done with them, and may have no hash or no length."""

import torch
from torch.utils import data

from differential.generated.counting import counting
from differential.training import BATCH_SIZE, Samples

METHODS = ("__getattr__", "__hash__", "__eq__", "__bool__", "__repr__")
PROTOCOL_METHODS = ("__len__", "__iter__", "__getitem__", "__getitems__", "set_epoch")  # only where the base has them


class Stream(data.IterableDataset):
    def __init__(self, count):
        self.samples = Samples(count)

    def __iter__(self):
        return (self.samples[index] for index in range(self.samples.count))


class SizedStream(Stream):
    def __len__(self):
        return self.samples.count


class Indices(data.Sampler):
    """Has no length."""

    def __init__(self, dataset):
        self.count = len(dataset)

    def __iter__(self):
        return iter(torch.randperm(self.count).tolist())


class Forwarding(data.DataLoader):
    def __iter__(self):
        yield from super().__iter__()


class Prefetcher:
    """Is no DataLoader, but holds one."""

    def __init__(self, *arguments, **options):
        self.inner = data.DataLoader(*arguments, **options)

    def __iter__(self):
        return iter(self.inner)

    def __len__(self):
        return len(self.inner)


SAMPLERS = {
    data.SequentialSampler: {},
    data.RandomSampler: {},
    data.DistributedSampler: {"num_replicas": 1, "rank": 0},
    Indices: {},
}


def subclass(plan, label, base):
    chosen = plan.some_of(METHODS, least=len(METHODS) - 1)
    chosen += [name for name in PROTOCOL_METHODS if hasattr(base, name)]
    chosen += [name for name in ("__getattribute__", "__class__") if plan.chance(0.4)]
    hashable = plan.chance(0.6)
    plan.describe(
        f"  {label}: {base.__name__}{'' if hashable else ' with no hash'}, counts {', '.join(sorted(chosen))}"
    )
    return counting(base, label, chosen, hashable)


def dataset(plan, samples):
    base = plan.random.choice([Samples, Samples, data.Subset, data.ConcatDataset, Stream, SizedStream])
    made = subclass(plan, "dataset", base)
    if base is data.Subset:
        return made(subclass(plan, "inner_dataset", Samples)(samples), range(samples))
    if base is data.ConcatDataset:
        return made([subclass(plan, "inner_dataset", Samples)(samples - 1), Samples(1)])
    return made(samples)


def sampling(plan, source):
    """The DataLoader's options that say how it draws from the dataset."""
    if isinstance(source, data.IterableDataset):
        return {"batch_size": BATCH_SIZE}
    base = plan.random.choice(list(SAMPLERS))
    sampler = subclass(plan, "sampler", base)(source, **SAMPLERS[base])
    if plan.chance(0.5):
        return {"batch_size": BATCH_SIZE, "sampler": sampler}
    return {"batch_sampler": subclass(plan, "batch_sampler", data.BatchSampler)(sampler, BATCH_SIZE, drop_last=False)}


def generate(plan):
    plan.epochs = plan.random.randint(1, 3)
    plan.steps *= plan.epochs
    plan.describe(f"epochs: {plan.epochs}")

    def make_loader(samples, collate):
        plan.describe(f"a loader of {samples} samples:")
        source = dataset(plan, samples)
        base = plan.random.choice([data.DataLoader, data.DataLoader, Forwarding, Prefetcher])
        return subclass(plan, "loader", base)(source, collate_fn=collate, **sampling(plan, source))

    plan.make_loader = make_loader
