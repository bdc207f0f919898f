"""The text form of schedules. `not` binds tightest, then `and`, then `or`."""

import functools
import operator
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from fkat_core._text.messages import quote, unknown
from fkat_core._text.units import TIME_UNITS, parse_seconds

MAX_LENGTH = 10_000
MAX_DEPTH = 32
MAX_RANK = 1_000_000

_SYMBOLS = {"&": "and", "&&": "and", "|": "or", "||": "or", "~": "not", "!": "not"}
_TOKEN = re.compile(r"\s*(\d[\d_]*(?:\.\d+)?|\.\d+|[^\W\d]+(?:-[^\W\d]+)*|&&|\|\||\S)")
_NAME = re.compile(r"""\s*(?:"([^"]*)"|'([^']*)'|([^\s()&|,"']+))""")
_STEP_WORDS = ("steps", "step")
_BATCH_WORDS = ("batches", "batch")
_UNITS = (*_STEP_WORDS, *_BATCH_WORDS, *TIME_UNITS)
_CYCLE_WORDS = ("wait", "warmup", "warm_up", "active", "repeat", "frequency")


def parse(text: str, classes: Mapping[str, Callable[..., Any]]) -> Any:
    """Build a schedule from its text. Raises ValueError.

    `classes` has the class of each term, by its name. The terms are joined with `&`, `|` and `~`.
    """
    if len(text) > MAX_LENGTH:
        raise ValueError(f"a schedule may have {MAX_LENGTH:,} characters, and this has {len(text):,}")
    parser = _Parser(text, classes)
    schedule = parser.either()
    parser.expect_end()
    return schedule


def parse_ranks(text: str) -> list[int]:
    """The ranks in a text such as `0,3` or `0-7`."""
    parser = _Parser(text[:MAX_LENGTH].strip(" ,[]"), {})
    ranks = parser.ranks()
    parser.expect_end()
    return ranks


class _Parser:
    """Reads a schedule by recursive descent. Each method reads one piece of the grammar, and moves past it."""

    def __init__(self, text: str, classes: Mapping[str, Callable[..., Any]]) -> None:
        self._make = classes
        self._text = text.strip("\ufeff, \t\r\n").replace("\N{EN DASH}", "-")
        self._at = 0
        self._depth = 0
        self._ranks_left = MAX_RANK

    def either(self) -> Any:
        schedule = self._both()
        while self._accept("or"):
            schedule |= self._both()
        return schedule

    def expect_end(self) -> None:
        word = self._peek()
        if word.isalpha():
            raise ValueError(unknown("word", word, ["and", "or", "for"]))
        if word:
            raise ValueError(f'unexpected "{word}"')

    def _both(self) -> Any:
        schedule = self._term()
        while self._accept("and"):
            schedule &= self._term()
        return schedule

    def _term(self) -> Any:
        terms: dict[str, Callable[[], Any]] = {
            "never": self._make["Never"],
            "always": self._make["Always"],
            "every": self._every,
            "cycle": self._cycle,
            "stage": self._stages,
            "tag": self._tag,
            "not": self._negated,
            "(": self._bracketed,
            "step": self._steps,
            "steps": self._steps,
            "rank": self._global_ranks,
            "ranks": self._global_ranks,
            "local_rank": self._local_ranks,
            "local_ranks": self._local_ranks,
        }
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise ValueError(f"a schedule may be nested {MAX_DEPTH} deep")
        word = self._word(terms, 'a schedule such as "every 100 steps"')
        term = terms[word]()
        self._depth -= 1
        return term

    def _tag(self) -> Any:
        return self._make["Tag"](self._name("a tag's name"))

    def _negated(self) -> Any:
        return ~self._term()

    def _global_ranks(self) -> Any:
        return self._make["Rank"](self.ranks())

    def _local_ranks(self) -> Any:
        return self._make["LocalRank"](self.ranks())

    def _bracketed(self) -> Any:
        schedule = self.either()
        if not self._accept(")"):
            self.expect_end()
            raise ValueError('a "(" is never closed')
        return schedule

    def _every(self) -> Any:
        amount = self._take() if self._at_number() else "1"
        if self._peek() == ",":
            raise ValueError("write the number without a comma, as in 1000 or 1.5")
        unit = self._word(_UNITS, '"steps", "batches" or a unit of time')
        if unit in TIME_UNITS:
            duration = amount + unit
            while self._at_number():
                duration += self._take() + self._word(TIME_UNITS, "a unit of time")
            seconds = parse_seconds(duration)
            return self._make["Every"](seconds=seconds, length=self._length(_STEP_WORDS))
        if unit in _STEP_WORDS:
            return self._make["Every"](steps=_whole(amount), length=self._length(_STEP_WORDS))
        return self._make["Every"](batches=_whole(amount), length=self._length(_BATCH_WORDS))

    def _length(self, unit_words: tuple[str, ...]) -> int:
        if not self._accept("for"):
            return 1
        length = self._number()
        if not self._accept(*unit_words) and self._peek() in _UNITS:
            raise ValueError(f"this window's length is counted in {unit_words[0]}")
        return length

    def _steps(self) -> Any:
        windows = [self._make["Steps"](first, last) for first, last in self._ranges()]
        return functools.reduce(operator.or_, windows)

    def _stages(self) -> Any:
        schedule = self._make["InStage"](self._name("a stage"))
        while self._accept(","):
            schedule |= self._make["InStage"](self._name("a stage"))
        return schedule

    def _cycle(self) -> Any:
        values: dict[str, int] = {}
        while self._peek() not in ("", "and", "or", ")"):
            if self._accept(","):
                continue
            name = self._word(_CYCLE_WORDS, "a name").replace("_", "")
            if name in values:
                raise ValueError(f'"{name}" is given twice')
            self._accept("=")
            values[name] = self._number()
        return self._make["Cycle"](**values)

    def ranks(self) -> list[int]:
        ranks: list[int] = []
        for first, last in self._ranges():
            if last < first:
                raise ValueError(f"the range {first}-{last} runs backwards")
            self._ranks_left -= last - first + 1
            if self._ranks_left < 0:
                raise ValueError(f"a schedule may name {MAX_RANK:,} ranks")
            ranks.extend(range(first, last + 1))
        return ranks

    def _ranges(self) -> list[tuple[int, int]]:
        ranges = []
        while True:
            first = self._number()
            last = self._number() if self._accept("-", "to") else first
            ranges.append((first, last))
            comma = False
            while self._accept(","):
                comma = True
            if not (comma and self._at_number()):
                return ranges
            if re.fullmatch(r"0\d\d", self._peek()):
                raise ValueError("write the number without a comma, as in 1000")

    def _number(self) -> int:
        if not self._at_number():
            word = self._peek()
            where = f"before {quote(word)}" if word else "at the end"
            raise ValueError(f"expected a number {where}")
        return _whole(self._take())

    def _name(self, expected: str) -> str:
        match = _NAME.match(self._text, self._at)
        if not match:
            raise ValueError(f"expected {expected}")
        self._at = match.end()
        return match[match.lastindex or 0]

    def _word(self, choices: Iterable[str], expected: str) -> str:
        word = self._take()
        if word in choices:
            return word
        if word[:1].isalpha():
            raise ValueError(unknown("word", word, [choice for choice in choices if choice != "("]))
        where = f"in place of {quote(word)}" if word else "at the end"
        raise ValueError(f"expected {expected} {where}")

    def _at_number(self) -> bool:
        token = self._peek()
        return token[-1:].isdecimal() and not token[0].isalpha()

    def _accept(self, *words: str) -> bool:
        """Move past the next token if it is one of these."""
        if self._peek() not in words:
            return False
        self._take()
        return True

    def _peek(self) -> str:
        match = _TOKEN.match(self._text, self._at)
        if not match:
            return ""
        token = match[1].lower()
        if token in _SYMBOLS:
            return _SYMBOLS[token]
        return token if token == "-" else token.replace("-", "_")

    def _take(self) -> str:
        token = self._peek()
        match = _TOKEN.match(self._text, self._at)
        if match:
            self._at = match.end()
        return token


def _whole(text: str) -> int:
    digits = text.replace("_", "")
    if not digits.isdecimal() or len(digits) > 15:
        raise ValueError(f"expected a whole number of at most 15 digits, not {quote(text)}")
    return int(digits)
