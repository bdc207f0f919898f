"""What is known of the loaders that batches come from."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch.utils.data import DistributedSampler, IterableDataset, RandomSampler

from fkat_audit._evidence.origins import Origin, origins
from fkat_audit._facts import LoaderFacts
from fkat_core import Frame, user_frame
from fkat_torch.loaders import number_of_batches
from fkat_torch.objects import attributes, is_a


def source_of(iterator: Any) -> Any:
    """The object that identifies an iterator's data: its dataset or, if that takes no weak reference, its sampler."""
    candidates = (iterator._dataset, *_samplers(iterator._index_sampler), iterator)
    return next(candidate for candidate in candidates if type(candidate).__weakrefoffset__)


def loader_facts(
    iterator: Any,
    source: int,
    made: Origin | None,
    line_of: Callable[[Frame | None], str | None],
) -> LoaderFacts:
    """Describe a DataLoader from its iterator. `made` is where the job made the loader."""
    dataset = iterator._dataset
    samplers = list(_samplers(iterator._index_sampler))
    is_iterable = is_a(dataset, IterableDataset)
    may_shuffle = [*samplers, dataset] if is_iterable else samplers
    shuffler = next(filter(_shuffles, may_shuffle), None)
    splitter = next((sampler for sampler in samplers if is_a(sampler, DistributedSampler)), None)
    distributed = attributes(splitter)
    order = _order(distributed) if all(map(_is_torchs, samplers)) else None
    iteration = _start_of_iter(dataset) if is_iterable else None
    frame = iteration
    if made and (made.is_direct or not iteration):
        frame = made.frame
    shuffler_made = origins.loaders.get(shuffler)
    return LoaderFacts(
        source=source,
        line=line_of(frame),
        length=_whole_number(number_of_batches(iterator)),
        workers=_whole_number(iterator._num_workers) or 0,
        is_iterable=is_iterable,
        dataset_name=type(dataset).__name__,
        iteration_line=line_of(iteration),
        replicas=_whole_number(distributed.get("num_replicas")),
        shuffler=None if shuffler is None else type(shuffler).__name__,
        shuffler_line=line_of(shuffler_made.frame if shuffler_made else None),
        has_set_epoch=hasattr(type(shuffler), "set_epoch"),
        order=order,
    )


def _order(settings: Mapping[str, Any]) -> list[int] | None:
    """The numbers that decide the order of a DistributedSampler with these settings, if it shuffles."""
    if not settings.get("shuffle"):
        return None
    numbers = [_whole_number(settings[name]) for name in ("seed", "epoch", "total_size")]
    if None in numbers:
        return None
    return [number or 0 for number in numbers]


def _start_of_iter(dataset: Any) -> Frame | None:
    """The first line of the dataset's `__iter__`, if that is the user's own code."""
    method = getattr(type(dataset), "__iter__", None)
    code = getattr(method, "__code__", None)
    if code is None:
        return None
    return user_frame([Frame(code.co_filename, code.co_firstlineno, code.co_name)])


def _whole_number(value: Any) -> int | None:
    """The value as a plain `int`, or None. The job may have passed a NumPy integer, which cannot be stored."""
    return int(value) if is_a(value, int) or type(value).__module__ == "numpy" else None


def _samplers(sampler: Any, depth: int = 4) -> Iterator[Any]:
    """Yield this sampler, and those that it wraps."""
    if sampler is not None and depth:
        yield sampler
        stored = attributes(sampler)
        yield from _samplers(stored.get("batch_sampler", stored.get("sampler")), depth - 1)


def _shuffles(source: Any) -> bool:
    says_so = attributes(source).get("shuffle") is True
    return is_a(source, RandomSampler) or (says_so and hasattr(type(source), "set_epoch"))


def _is_torchs(sampler: Any) -> bool:
    return type(sampler).__module__.startswith("torch.utils.data")
