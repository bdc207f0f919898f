"""Which sample made the loading of a batch fail. This runs where the batch was loaded, which may be in a worker."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from fkat_crash._inspection.frames import Call, calls_of, is_about_a_range, tensors_on_the_line
from fkat_torch.batches import form_of
from fkat_torch.indices import as_indices, name_in_dataset, under_subsets
from fkat_torch.objects import attributes, container_of, is_a, is_plain, members, unwrapped
from fkat_torch.tensors import unobserved

_MOST_COMPARED = 1024  # samples
_MOST_PARTS = 32  # of one container
_DEEPEST = 3
_MOST_SENTENCES = 3
_MISSING = "missing"


def clues_from_loading(error: BaseException) -> list[str]:
    """Sentences on the sample at fault. Empty unless the error came from a DataLoader reading or collating."""
    calls = calls_of(error)
    fetching = [call.is_torchs("torch.utils.data._utils.fetch", "fetch") for call in calls]
    if not any(fetching):
        return []
    depth = fetching.index(True)
    variables = calls[depth].variables
    inner = calls[depth + 1 :]
    dataset = attributes(variables.get("self")).get("dataset")
    samples = as_indices(variables.get("possibly_batched_index"))
    data = variables.get("data")
    with unobserved():
        if type(data) is list and len(data) == len(variables.get("possibly_batched_index") or ()):
            clues = _odd_samples(data[:_MOST_COMPARED], samples, dataset)
        else:
            clues = _sample_being_read(inner, samples, dataset)
        return clues + tensors_on_the_line(inner, is_about_a_range(type(error).__name__))


def _sample_being_read(calls: Sequence[Call], samples: Sequence[int], dataset: Any) -> list[str]:
    """A sentence that names the sample that was being read, if that can be told.

    A `Subset` asks the dataset under it directly, by that dataset's indices, so those are translated back.
    """
    call = next((call for call in calls if call.place.function == "__getitem__"), None)
    if len(samples) != 1 and call is not None and call.frame.f_code.co_argcount >= 2:
        self_name, index_name = call.frame.f_code.co_varnames[:2]
        variables = call.variables
        is_outermost = variables.get(self_name) is dataset
        known_as = samples if is_outermost else under_subsets(samples, dataset)
        asked = as_indices(variables.get(index_name))
        pairs = zip(samples, known_as, strict=False)
        samples = [sample for sample, alias in pairs if (alias,) == asked][:1]
    if len(samples) != 1:
        return []
    return [f"It was raised while reading {name_in_dataset(samples, dataset)}."]


def _odd_samples(data: list[Any], samples: Sequence[int], dataset: Any) -> list[str]:
    """Sentences on the samples that differ from most of the batch or, failing that, on the parts that vary."""

    def name(rows: Sequence[int]) -> str:
        if len(samples) != len(data):
            return f"item {rows[0]} of the batch"
        return name_in_dataset([samples[row] for row in rows], dataset)

    parts = [dict(_parts(sample, "sample", 0)) for sample in data]
    exceptions: dict[tuple[int, ...], str] = {}  # by their rows, so that each fault is told once
    variations = []
    for part in dict.fromkeys(part for sample in parts for part in sample):
        rows_by_form = defaultdict(list)
        for row, sample in enumerate(parts):
            rows_by_form[sample.get(part, _MISSING)].append(row)
        sizes = Counter({form: len(rows) for form, rows in rows_by_form.items()})
        usual, count = sizes.most_common(1)[0]
        others = {form: rows for form, rows in rows_by_form.items() if form != usual}
        if 2 * count > len(data):
            for form, rows in others.items():
                sentence = f"In {name(rows)}, `{part}` is {form}. In {count} of the batch's {len(data)} it is {usual}."
                exceptions.setdefault(tuple(rows), sentence)
        else:
            forms = sorted(rows_by_form, key=lambda form: (len(form), form))
            ends = (forms[0], forms[-1])
            examples = " and ".join(f"{form} in {name(rows_by_form[form][:1])}" for form in ends)
            variations.append(f"The batch's samples differ in `{part}`, which is {examples}.")
    return [*exceptions.values(), *variations][:_MOST_SENTENCES]


def _parts(value: Any, name: str, depth: int) -> Iterator[tuple[str, str]]:
    """The name of each part of a sample, and its shape or type. Its values are left out."""
    form = form_of(value)
    inside = unwrapped(value)
    container = container_of(inside)
    if form is not None:
        yield name, str(form)
    elif container is None:
        yield name, "None" if value is None else f"of the type {type(value).__name__}"
    else:
        items = members(inside, _MOST_PARTS)
        is_a_record = container is dict or (container is tuple and not depth)
        is_a_row = not is_a_record and all(is_plain(item) and item is not None for _, item in items)
        if is_a(inside, dict):
            yield name, "a dict"
        else:
            yield name, f"a {container.__name__} of {container.__len__(inside)}"
        if depth < _DEEPEST and not is_a_row:
            for step, item in items:
                suffix = step if step.startswith("[") else f".{step}"
                yield from _parts(item, name + suffix, depth + 1)
