"""The shapes and types of the batches so far, and how one batch differs from them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

_MOST_NAMES = 256  # as the keys may be new in each batch
_MOST_NAMED = 3


class Form(NamedTuple):
    """The `shape` and the `dtype` of a tensor or an array."""

    shape: tuple[int, ...]
    dtype: str

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)}"


class Layout(NamedTuple):
    """A batch's `forms`, by the expression that gives each, and the number of its `samples` if that is known."""

    forms: Mapping[str, Form]
    samples: int | None


class Difference(NamedTuple):
    """A `sentence` on how a batch differs. `overlong` names a tensor that is longer than ever in dimension 1."""

    sentence: str
    overlong: str | None = None


class _Change(NamedTuple):
    """A `size` in one `dimension` that lies outside the `usual` ones."""

    dimension: int
    size: int
    usual: str
    is_longer: bool


class _Span:
    """The smallest and the largest of some sizes."""

    def __init__(self, size: int) -> None:
        self.low = size
        self.high = size

    def add(self, size: int) -> None:
        if size < self.low:
            self.low = size
        elif size > self.high:
            self.high = size

    def __contains__(self, size: int) -> bool:
        return self.low <= size <= self.high

    def __str__(self) -> str:
        return f"{self.low:,}" if self.low == self.high else f"{self.low:,} to {self.high:,}"


class _Seen:
    """What one tensor of the batches has been like."""

    def __init__(self) -> None:
        self.dtypes: set[str] = set()
        self.spans: dict[int, list[_Span]] = {}  # by the number of dimensions

    def add(self, form: Form) -> None:
        self.dtypes.add(form.dtype)
        spans = self.spans.get(len(form.shape))
        if spans is None:
            self.spans[len(form.shape)] = [_Span(size) for size in form.shape]
            return
        for span, size in zip(spans, form.shape, strict=True):
            span.add(size)


class UsualShapes:
    """The ranges of sizes and the types that the batches of one loader have had."""

    def __init__(self) -> None:
        self.latest: Layout | None = None
        """The one that was added last."""
        self._seen: dict[str, _Seen] = {}
        self._always: set[str] = set()
        self._samples: _Span | None = None

    def add(self, layout: Layout) -> None:
        """Count this batch as usual."""
        self._always = self._always.intersection(layout.forms) if self.latest else set(layout.forms)
        self.latest = layout
        if layout.samples is not None:
            self._samples = self._samples or _Span(layout.samples)
            self._samples.add(layout.samples)
        for name, form in layout.forms.items():
            if name not in self._seen and len(self._seen) < _MOST_NAMES:
                self._seen[name] = _Seen()
            if name in self._seen:
                self._seen[name].add(form)

    def is_short(self, layout: Layout) -> bool:
        """Whether this batch has fewer samples than some earlier one, as the last one of a pass may."""
        if self._samples is None or layout.samples is None:
            return False
        return layout.samples < self._samples.high

    def differences(self, layout: Layout, is_training: bool = True) -> list[Difference]:
        """How this batch differs from all earlier ones. Clear `is_training` if it is an evaluation's batch."""
        if self.latest is None:
            return []
        others = "earlier ones" if is_training else "the training batches"
        found = self._other_count(layout, others, is_training) or self._missing(layout, others)
        return found + self._other_types(layout, others) + self._other_sizes(layout, others)

    def _other_count(self, layout: Layout, others: str, is_training: bool) -> list[Difference]:
        if self._samples is None or layout.samples is None or layout.samples in self._samples:
            return []
        noun = "sample" if layout.samples == 1 else "samples"
        sentence = f"This batch has {layout.samples:,} {noun}, and {others} had {self._samples}."
        if is_training and self.is_short(layout):
            sentence += " As the last of a pass, drop_last=True would leave it out."
        return [Difference(sentence)]

    def _missing(self, layout: Layout, others: str) -> list[Difference]:
        missing = sorted(self._always.difference(layout.forms))
        if not missing:
            return []
        return [Difference(f"This batch lacks {_listed(missing)}, which all {others} had.")]

    def _other_types(self, layout: Layout, others: str) -> list[Difference]:
        found = []
        for name, form in layout.forms.items():
            seen = self._seen.get(name)
            if seen is None:
                continue
            if form.dtype not in seen.dtypes:
                usual = " or ".join(sorted(seen.dtypes))
                sentence = f"{name} is {form.dtype} in this batch, and was {usual} in {others}."
                found.append(Difference(sentence))
            if len(form.shape) not in seen.spans:
                first_spans = next(iter(seen.spans.values()))
                usual = ", ".join(map(str, first_spans))
                shape = list(form.shape)
                sentence = f"{name} has the shape {shape}, and had [{usual}] in {others}."
                found.append(Difference(sentence))
        return found[:_MOST_NAMED]

    def _other_sizes(self, layout: Layout, others: str) -> list[Difference]:
        """Describe sizes outside their usual range. Tensors that differ alike, like tokens and mask, share one."""
        names_by_change: dict[_Change, list[str]] = {}
        for name, form in layout.forms.items():
            spans = self._seen[name].spans.get(len(form.shape), []) if name in self._seen else []
            for dimension, (size, span) in enumerate(zip(form.shape, spans, strict=False)):
                counts_the_samples = size == layout.samples and str(span) == str(self._samples)
                if size not in span and not counts_the_samples:
                    change = _Change(dimension, size, str(span), is_longer=size > span.high)
                    names_by_change.setdefault(change, []).append(name)
        found = [_described(change, names, others) for change, names in names_by_change.items()]
        return found[:_MOST_NAMED]


def _described(change: _Change, names: Sequence[str], others: str) -> Difference:
    sentence = (
        f"This batch is {change.size:,} long in dimension {change.dimension} of {_listed(names)}, "
        f"and {others} were {change.usual}."
    )
    is_overlong = change.is_longer and change.dimension == 1
    return Difference(sentence, overlong=names[0] if is_overlong else None)


def _listed(names: Sequence[str]) -> str:
    if len(names) > _MOST_NAMED:
        return f"{', '.join(names[:_MOST_NAMED])} and {len(names) - _MOST_NAMED} more"
    return " and ".join(names)
