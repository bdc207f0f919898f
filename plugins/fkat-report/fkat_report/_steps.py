"""One rank's steps through all its processes. A step that was done again counts once, as it went the last time."""

import operator
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress, count, pairwise
from typing import Any

from fkat_core import Process, StepTable


class Steps:
    """An index of one rank's steps. It holds nine bytes for each, and reads their figures again when asked."""

    def __init__(self, stage: str) -> None:
        self.stage = stage
        self.numbers = array("I")
        """Ascending."""
        self.profiled = array("B")
        self._places = array("I")  # among all the records that were added
        self._lengths: dict[Process, int] = {}

    def add(self, process: Process, table: StepTable) -> list[slice]:
        """Index a table's steps, and return its slices in which the step numbers rise.

        Each slice replaces all steps that were indexed before, from its first number on.
        """
        numbers = table.column("number")
        first_place = sum(self._lengths.values())
        places = range(first_place, first_place + len(table))
        self._lengths[process] = self._lengths.get(process, 0) + len(table)
        goes_back = map(operator.le, numbers[1:], numbers)
        breaks = list(compress(count(1), goes_back))
        stretches = [slice(start, stop) for start, stop in pairwise([0, *breaks, None])]
        for stretch in stretches:
            kept = bisect_left(self.numbers, numbers[stretch.start])
            del self.numbers[kept:]
            del self.profiled[kept:]
            del self._places[kept:]
            self.numbers.extend(numbers[stretch])
            self.profiled.extend(table.column("profiled")[stretch])
            self._places.extend(places[stretch])
        return stretches

    def columns(
        self, names: Sequence[str], indices: Iterable[int]
    ) -> Iterator[tuple[Process, dict[str, "array[Any]"]]]:
        """Yield these columns for the steps at these indices of `numbers`, a table at a time, each with its process."""
        is_chosen = bytearray(sum(self._lengths.values()))
        for index in indices:
            is_chosen[self._places[index]] = True
        end = 0
        for process, length in self._lengths.items():
            place = end
            end += length
            for table in process.steps(self.stage):
                # A live process has more steps by now.
                chosen = is_chosen[place : min(place + len(table), end)]
                place += len(table)
                if True in chosen:
                    yield process, {name: _selected(table.column(name), chosen) for name in names}


def _selected(column: "array[Any]", chosen: bytearray) -> "array[Any]":
    return array(column.typecode, compress(column, chosen))
