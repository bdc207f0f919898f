"""What is odd about a batch, next to the healthy ones that were sampled before it.

All of it is to be called inside `unobserved()`.
"""

import io
import math
import warnings
from collections.abc import Iterable, Iterator, Mapping
from itertools import compress, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fkat_core import Budget
from fkat_torch.batches import is_array
from fkat_torch.objects import is_a
from fkat_torch.tensors import bounded, field, footprint, local

BYTES_IN_MEMORY = 64 * Budget.bytes
"""The limit on bytes read from a batch that has spoilt a step, or from a tensor on a device. Nothing is copied."""

_MAX_TENSORS = 32
_MOST_REMEMBERED = 100 * _MAX_TENSORS
_MAX_ROWS = 4096
_MOST_ROWS_READ = 65_536  # as each takes several numbers of our own
_IGNORED_LABEL = -100
_HUGE_FACTOR = 10
_HUGE_ALONE = 1e4
_MOST_ROWS_NAMED = 64


class Rows(NamedTuple):
    """Some rows of a tensor that has `height` of them: how many (`marked`), and the `first` few."""

    first: tuple[int, ...] = ()
    marked: int = 0
    height: int = 0

    def __bool__(self) -> bool:
        return self.marked > 0

    def __str__(self) -> str:
        if self.marked == 1:
            return f"row {self.first[0]}"
        if self.marked == self.height:
            return "every row"
        return f"row {self.first[0]} and {self.marked - 1} more"


class Oddity(NamedTuple):
    """Something about a batch that healthy ones did not have: a `text`, its `kind`, and the `rows` that have it."""

    text: str
    kind: str
    rows: Rows = Rows()

    @property
    def is_non_finite(self) -> bool:
        """It is a NaN or an infinity."""
        return self.kind in ("NaN", "inf", "-inf")


class Trait(NamedTuple):
    """Something of one `kind` that the tensor under a `key` has in some `rows`, and a `text` that says so."""

    key: str
    kind: str
    text: str
    needs_comparison: bool = False
    """Many healthy batches have it, so it says nothing until some have been seen."""
    rows: Rows = Rows()


class Profile(NamedTuple):
    """One batch's `traits`, the `magnitudes` of its floats, also `by_row`, and the `ranges` of its integers."""

    traits: list[Trait]
    magnitudes: dict[str, float]
    by_row: dict[str, Tensor]
    ranges: dict[str, tuple[int, int]]


def readable(
    named: Iterable[tuple[str, Any]],
    most_bytes: int,
    from_the_end: bool = False,
) -> dict[str, Tensor]:
    """Views of the tensors among a batch's `contents`, cut so that those on the host have `most_bytes` in all."""
    tensors = dict(islice(_dense_tensors(named), _MAX_TENSORS))
    rows = slice(-_MOST_ROWS_READ, None) if from_the_end else slice(_MOST_ROWS_READ)
    smallest_first = sorted(tensors, key=lambda key: footprint(tensors[key]))
    for done, key in enumerate(smallest_first):
        tensor = tensors[key][rows] if tensors[key].dim() else tensors[key]
        if tensor.is_cpu:
            share = most_bytes // (len(tensors) - done)
            tensors[key] = bounded(tensor, share, from_the_end)
            most_bytes -= footprint(tensors[key])
        else:
            tensors[key] = bounded(tensor, BYTES_IN_MEMORY)
    return tensors


def saved(named: Iterable[tuple[str, Any]]) -> bytes:
    """A file for `torch.load`, with copies of the tensors among a batch's `contents`. Waits for the device."""
    copies = {key: tensor.to("cpu", copy=True) for key, tensor in _dense_tensors(named)}
    file = io.BytesIO()
    torch.save(copies, file)
    return file.getvalue()


def profile(tensors: Mapping[str, Tensor]) -> Profile:
    """Measure a batch's tensors. Waits for the device."""
    found = Profile(traits=[], magnitudes={}, by_row={}, ranges={})
    first_with: dict[tuple[Any, ...], tuple[str, int]] = {}
    for key, tensor in tensors.items():
        rows = _as_rows(tensor)
        within_a_row = tuple(range(1, rows.dim()))
        try:
            lows = rows.amin(within_a_row)
            highs = rows.amax(within_a_row)
        except RuntimeError:  # torch cannot compare this type
            continue
        if tensor.dim() and len(rows) == 1:
            text = "it has a single sample"
            found.traits.append(Trait("batch", "single", text, needs_comparison=True))
        if tensor.is_floating_point():
            found.traits.extend(_float_traits(key, rows, lows, highs, found))
            found.traits.extend(islice(_duplicates(key, tensors, rows, lows, highs, first_with), 1))
        else:
            found.traits.extend(_label_traits(key, rows, lows.long(), highs.long(), found))
    return found


def profile_of_magnitudes(magnitudes: Mapping[str, float]) -> Profile:
    """A profile from each tensor's largest magnitude alone, for a batch whose device could not be waited for."""
    found = Profile(traits=[], magnitudes={}, by_row={}, ranges={})
    for key, value in magnitudes.items():
        if math.isnan(value):
            found.traits.append(Trait(key, "NaN", f"{key} holds NaN"))
        elif math.isinf(value):
            found.traits.append(Trait(key, "inf", f"{key} holds inf", needs_comparison=True))
        else:
            found.magnitudes[key] = value
    return found


class UsualBatches:
    """What healthy batches hold. NaN that marks a missing value, or -inf in a mask, is in them too, so is not odd."""

    def __init__(self) -> None:
        self._traits: set[tuple[str, str]] = set()
        self._magnitudes: dict[str, float] = {}
        self._has_seen_any = False
        self.ranges: dict[str, tuple[int, int]] = {}
        """The lowest and the highest value of each tensor of integers."""

    def add(self, healthy: Profile) -> None:
        """Count what this batch has as usual."""
        remembered = len(self._magnitudes) + len(self._traits) + len(self.ranges)
        if remembered > _MOST_REMEMBERED:  # the keys are new in each batch
            return
        self._has_seen_any = True
        self._traits.update((trait.key, trait.kind) for trait in healthy.traits)
        for key, value in healthy.magnitudes.items():
            self._magnitudes[key] = max(value, self._magnitudes.get(key, 0.0))
        for key, (low, high) in healthy.ranges.items():
            lowest, highest = self.ranges.get(key, (low, high))
            self.ranges[key] = (min(low, lowest), max(high, highest))

    def oddities(self, batch: Profile) -> tuple[Oddity, ...]:
        """What this batch has and the healthy ones did not, the most telling first."""
        new = [trait for trait in batch.traits if (trait.key, trait.kind) not in self._traits]
        new = [trait for trait in new if self._has_seen_any or not trait.needs_comparison]
        found = [Oddity(trait.text, trait.kind, trait.rows) for trait in new]
        for key, value in batch.magnitudes.items():
            usual = self._magnitudes.get(key)
            limit = _HUGE_FACTOR * max(usual or 0, 1)
            if usual and value > limit:
                rows = rows_where(batch.by_row[key] > limit) if key in batch.by_row else Rows()
                text = f"{key} holds a huge value, {value:.3g}, where others reach {usual:.3g}"
                found.insert(0, Oddity(text, "huge", rows))
            elif usual is None and value > _HUGE_ALONE:
                found.append(Oddity(f"{key} holds a huge value, {value:.3g}", "large"))
        return tuple(sorted(dict.fromkeys(found), key=lambda oddity: not oddity.is_non_finite))


def _dense_tensors(named: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Tensor]]:
    for key, value in named:
        tensor = _dense(value)
        if tensor is not None:
            yield key, tensor


def _dense(value: Any) -> Tensor | None:
    if is_a(value, Tensor):
        return local(value) if field(value, "layout") is torch.strided else None
    if not is_array(value) or value.dtype.kind not in "fib":
        return None
    if not (value.dtype.isnative and value.itemsize <= 8 and value.flags.c_contiguous):
        return None
    with warnings.catch_warnings(action="ignore"):  # that it is read-only
        return local(torch.from_numpy(value))


def _as_rows(tensor: Tensor) -> Tensor:
    """A view with at least two dimensions. Flattening the rows would copy a tensor that is not contiguous."""
    return tensor if tensor.dim() > 1 else torch.atleast_1d(tensor).unsqueeze(1)


def _width(rows: Tensor) -> int:
    return rows.numel() // len(rows)


def rows_where(marked: Tensor) -> Rows:
    """The rows in which a tensor of truth values has any that is true."""
    if marked.dim() != 1:
        marked = _as_rows(marked).flatten(1).any(1)
    truths = marked.tolist()
    first = islice(compress(range(len(truths)), truths), _MOST_ROWS_NAMED)
    return Rows(tuple(first), truths.count(True), len(truths))


def _float_traits(
    key: str,
    rows: Tensor,
    lows: Tensor,
    highs: Tensor,
    found: Profile,
) -> Iterator[Trait]:
    """Yield the traits of a tensor of floats, and note its magnitudes in `found`. `lows` and `highs` are by row."""
    largest = torch.maximum(-lows, highs)
    found.by_row[key] = largest.nan_to_num(0, 0, 0)
    found.magnitudes[key] = found.by_row[key].amax().item()
    if not largest.isfinite().all():
        yield from _non_finite_traits(key, rows, lows, highs)
    if rows.numel() > 1:
        low = lows.amin().item()
        if low == highs.amax().item():
            yield Trait(key, "constant", f"{key} is all {low:g}")
            return
    flat = _zero_or_constant_rows(key, rows, lows, highs, largest)
    if flat is not None:
        yield flat
    negative = rows_where(lows < 0)
    if negative:
        text = f"{key} holds a negative value in {negative}"
        yield Trait(key, "negative", text, needs_comparison=True, rows=negative)


def _non_finite_traits(key: str, rows: Tensor, lows: Tensor, highs: Tensor) -> Iterator[Trait]:
    marks = {"NaN": highs.isnan(), "inf": highs == math.inf, "-inf": lows == -math.inf}
    for kind, marked in marks.items():
        where = rows_where(marked)
        if where:
            text = f"{key} holds {kind} in {where}"
            yield Trait(key, kind, text, needs_comparison=kind == "-inf", rows=where)
    if highs.isnan().all() and bounded(rows, Budget.bytes).isnan().all():
        yield Trait(key, "all NaN", f"{key} is nothing but NaN")
    if _width(rows) > 1:
        masked = rows_where(highs == -math.inf)
        if masked:
            yield Trait(key, "masked", f"{key} is all -inf in {masked}", rows=masked)


def _zero_or_constant_rows(
    key: str,
    rows: Tensor,
    lows: Tensor,
    highs: Tensor,
    largest: Tensor,
) -> Trait | None:
    """The most telling of these: rows of nothing but 0, rows of one value, and rows whose least value is 0."""
    is_wide = _width(rows) > 1
    all_zero = rows_where(largest == 0)
    if all_zero:
        text = f"{key} is all 0 in {all_zero}" if is_wide else f"{key} is 0 in {all_zero}"
        return Trait(key, "zero row", text, needs_comparison=not is_wide, rows=all_zero)
    if not is_wide:
        return None
    constant = rows_where((lows == highs) & largest.isfinite())
    if constant:
        text = f"{key} has one value throughout {constant}"
        return Trait(key, "constant row", text, rows=constant)
    with_zero = rows_where(lows == 0)
    if with_zero:
        text = f"{key} holds 0 in {with_zero}"
        return Trait(key, "zero", text, needs_comparison=True, rows=with_zero)
    return None


def _label_traits(
    key: str,
    rows: Tensor,
    lows: Tensor,
    highs: Tensor,
    found: Profile,
) -> Iterator[Trait]:
    """Yield the traits of a tensor of integers or truth values, and note its range in `found`."""
    low = int(lows.amin())
    high = int(highs.amax())
    found.ranges[key] = (low, high)
    is_constant = low == high and rows.numel() > 1
    is_mask = rows.dtype is torch.bool or "mask" in key.lower()
    if low == high == _IGNORED_LABEL:
        yield Trait(key, "ignored", f"all labels in {key} are ignored ({_IGNORED_LABEL})")
    elif is_constant and low == 0 and is_mask:
        yield Trait(key, "empty", f"the mask {key} is empty")
    elif is_constant:
        value = bool(low) if rows.dtype is torch.bool else low
        yield Trait(key, f"all {low}", f"{key} is all {value}", needs_comparison=True)
    elif _width(rows) > 1:
        yield from _label_row_traits(key, rows, lows, highs)
    else:
        zero = rows_where(lows == 0)
        if zero:
            yield Trait(key, "zero", f"{key} is 0 in {zero}", needs_comparison=True, rows=zero)


def _label_row_traits(key: str, rows: Tensor, lows: Tensor, highs: Tensor) -> Iterator[Trait]:
    ignored = rows_where(highs == _IGNORED_LABEL)
    if ignored:
        text = f"all labels in {ignored} of {key} are ignored ({_IGNORED_LABEL})"
        yield Trait(key, "ignored row", text, rows=ignored)
    empty = rows_where((lows == 0) & (highs == 0))
    if empty:
        text = f"{key} is empty (all 0) in {empty}"
        yield Trait(key, "empty row", text, needs_comparison=True, rows=empty)
    if rows.dtype is torch.bool:
        full = rows_where(lows == 1)
        if full:
            text = f"{key} is all True in {full}"
            yield Trait(key, "full row", text, needs_comparison=True, rows=full)


def _duplicates(
    key: str,
    tensors: Mapping[str, Tensor],
    rows: Tensor,
    lows: Tensor,
    highs: Tensor,
    first_with: dict[tuple[Any, ...], tuple[str, int]],
) -> Iterator[Trait]:
    """Yield a trait for each row that repeats another, within a tensor or across tensors of one shape.

    Only rows that agree in a few numbers are compared in full. `first_with` has the first row seen with such numbers.
    """
    if _width(rows) < 2 or len(rows) > _MAX_ROWS:
        return
    row_shape = rows.shape[1:]
    first = [0] * len(row_shape)
    middle = [size // 2 for size in row_shape]
    last = [-1] * len(row_shape)
    in_every_row: list[Any] = [(slice(None), *place) for place in (first, middle, last)]
    samples = [rows[place] for place in in_every_row]
    marks = torch.stack([lows, highs, *samples], 1).tolist()
    for index, mark in enumerate(marks):
        low, high = mark[:2]
        if not low < high:  # constant or NaN, which is said already
            continue
        signature = (row_shape, rows.dtype, rows.device, *mark)
        other, row = first_with.setdefault(signature, (key, index))
        if (other, row) != (key, index) and torch.equal(tensors[other][row], rows[index]):
            within_one = f"rows {row} and {index} of {key}"
            across_two = f"{other}[{row}] and {key}[{index}]"
            same = within_one if other == key else across_two
            both = tuple(sorted({row, index}))
            yield Trait(key, f"same as {other}", f"{same} are duplicates", rows=Rows(both, len(both), len(rows)))
