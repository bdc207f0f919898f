"""Typed options: one frozen attrs class drives TOML, the environment, Python arguments and the help."""

import json
import math
import os
import re
import types
import typing
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import attrs

from fkat_core._text.messages import SettingsError, quote, unknown
from fkat_core._text.schedule_parser import parse_ranks
from fkat_core._text.secrets import HIDDEN, declare_secrets_in, redact_value
from fkat_core._text.units import parse_bytes, parse_seconds
from fkat_core.schedule import Schedule

T = TypeVar("T")

MAX_VALUE_LENGTH = 100_000
MAX_NESTING = 16
TRUE_WORDS = ("true", "yes", "on", "1", "y", "t")
FALSE_WORDS = ("false", "no", "off", "0", "n", "f")
_PLAIN_WORD = re.compile(r"[A-Z]?[a-z]{0,12}|[\d.-]{1,7}[A-Za-z]{0,3}")
_TABLE_ENTRY = re.compile(r"([\w-]+)=([^,]+)")


def _ranks(value: object) -> tuple[int, ...] | None:
    if isinstance(value, Iterable) and not isinstance(value, str):
        value = ",".join(map(str, value))
    return None if str(value).strip().lower() == "all" else tuple(parse_ranks(str(value)))


Seconds = Annotated[float, parse_seconds]
"""An option's type that takes `90`, `90s`, `1.5m` or `2 min`."""
Bytes = Annotated[int, parse_bytes]
"""An option's type that takes `4096`, `500MB` or `2 GiB`."""
Location = Annotated[str, "a URL or a path"]
"""An option's type that takes a URL, or a path, which is made absolute as a `Path` is."""
Ranks = Annotated[tuple[int, ...] | None, _ranks]


def option(default: T, help: str, *, minimum: float | None = None) -> T:
    """Declare a field of a plugin's `Options` class."""
    metadata = {"help": help, "minimum": minimum}
    if isinstance(default, dict):
        return typing.cast(T, attrs.field(factory=default.copy, metadata=metadata))
    return attrs.field(default=default, metadata=metadata)


@attrs.frozen
class Setting:
    """A value as it was given, and where."""

    value: object
    source: str
    base: Path | None = None
    """The folder that a relative path starts from, if not the working directory."""

    def error(self, problem: object, name: str = "") -> SettingsError:
        """The error to raise for a value that the option `name` cannot take. Secrets in the value are hidden."""
        value = redact_value(self.value, name)
        if isinstance(value, str) and value.lstrip().startswith("{"):
            value = "{...}"  # a table that could not be read may hold a secret anywhere
        elif isinstance(value, str):
            value = _TABLE_ENTRY.sub(lambda entry: f"{entry[1]}={redact_value(entry[2], entry[1])}", value[:500])
        return SettingsError(f"{self.source}={quote(value)}: {problem}")

    def name_error(self, problem: object) -> SettingsError:
        """The error to raise for a name that is no option's. Its value may be secret, so only plain words are shown."""
        is_plain = all(map(_PLAIN_WORD.fullmatch, re.split("[ ,]+", str(self.value))))
        return attrs.evolve(self, value=self.value if is_plain else HIDDEN).error(problem, self.source)


def normal(name: object) -> str:
    """A name in the one spelling that we compare: lower case, with underscores."""
    return re.sub(r"[-\s]+", "_", str(name).strip().lower())


def build(cls: type[T], given: Mapping[str, Setting], defaults: Mapping[str, object] | None = None) -> T:
    """An instance of the attrs class `cls` from those of the settings that are its fields."""
    hints = typing.get_type_hints(cls, include_extras=True)
    values = dict(defaults or {})
    used = []
    for field in attrs.fields(cls):  # type: ignore[arg-type]
        setting = given.get(field.name)
        if setting is None:
            continue
        try:
            value = convert(setting.value, hints[field.name], setting.base)
            declare_secrets_in(value, field.name)
            minimum = field.metadata.get("minimum")
            if minimum is not None and value is not None and value < minimum:
                raise ValueError(f"it must be at least {minimum:,}")
        except (ValueError, TypeError) as problem:
            raise setting.error(problem, field.name) from None
        values[field.name] = value
        used.append(field.name)
    try:
        return cls(**values)
    except (ValueError, TypeError) as problem:
        if not used:
            raise
        message = str(problem.args[0] if problem.args else problem)
        at_fault = next((name for name in used if name in message), used[-1])
        raise given[at_fault].error(message, at_fault) from None


def convert(value: object, kind: Any, base: Path | None = None) -> Any:
    """The value as the type `kind`. A relative path starts from `base`."""
    if isinstance(value, str):
        if len(value) > MAX_VALUE_LENGTH:
            raise ValueError(f"a value may have {MAX_VALUE_LENGTH:,} characters")
        value = value.strip()
    origin = typing.get_origin(kind)
    arguments = typing.get_args(kind)
    if kind == Location:
        text = convert(value, str)
        return text if "://" in text or not text else str(convert(text, Path, base))
    if origin is Annotated:
        return arguments[1](value)
    if origin in (types.UnionType, typing.Union):
        return _convert_union(value, arguments, base)
    if origin is Literal:
        return _choice(value, arguments)
    if origin in (tuple, list):
        return origin(convert(item, arguments[0], base) for item in _items(value))
    if dict in (origin, kind):
        return _table(value)
    if kind is bool:
        return _boolean(value)
    if kind in (int, float):
        return _number(value, kind)
    if kind is Schedule:
        return value if isinstance(value, Schedule) else Schedule.parse(str(value))
    if kind is str:
        return _text(value)
    if kind is Path:
        return _path(value, base)
    return value


def _boolean(value: object) -> bool:
    word = normal(value)
    if word not in TRUE_WORDS + FALSE_WORDS:
        raise ValueError(unknown("value", word, ["true", "false"]))
    return word in TRUE_WORDS


def _text(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | os.PathLike | int | float):
        raise ValueError(f"expected text, not a {type(value).__name__}")
    if "\0" in str(value):
        raise ValueError("it holds a NUL character")
    return str(value)


def _path(value: object, base: Path | None) -> Path:
    text = _text(value)
    if re.match(r"\w{2,}://", text):
        raise ValueError("expected a local path. To copy the run to a URL, set FKAT_FSSPEC_URL")
    return (base or Path.cwd()) / os.path.expanduser(text)


def _convert_union(value: object, kinds: tuple[Any, ...], base: Path | None) -> Any:
    if types.NoneType in kinds and (value is None or normal(value) in ("none", "null")):
        return None
    problem = None
    for kind in kinds:
        if kind is not types.NoneType:
            try:
                return convert(value, kind, base)
            except ValueError as error:
                problem = error
    raise problem or ValueError("expected nothing")


def _choice(value: object, choices: tuple[Any, ...]) -> Any:
    value = getattr(value, "name", value) if hasattr(type(value), "__members__") else value  # pybind's enums too
    by_name = {normal(choice): choice for choice in choices}
    if normal(value) in by_name:
        return by_name[normal(value)]
    if "off" in by_name and normal(value) in FALSE_WORDS:
        return by_name["off"]
    raise ValueError(unknown("value", str(value), map(str, choices)))


def _number(value: object, kind: type[int | float]) -> float:
    try:
        number = float(str(value))
    except ValueError:
        number = math.nan
    if not math.isfinite(number) or (kind is int and not number.is_integer()):
        hint = " without a comma" if "," in str(value) else ""
        raise ValueError(f"expected a {'whole ' if kind is int else ''}number{hint}")
    return kind(number)


def _items(value: object) -> list[object]:
    if isinstance(value, str):
        items = [part.strip(" \t\r\n\"'") for part in value.strip("[]").split(",")]
        return [item for item in items if item]
    return list(value) if isinstance(value, Iterable) else [value]


def _table(value: object) -> dict[str, Any]:
    """A dict from a mapping, from JSON, or from `name=value, name=value`."""
    if isinstance(value, str) and value.startswith("{"):
        if value.count("{") + value.count("[") > 500:
            raise ValueError("it has too many nested parts")
        value = json.loads(value)
    elif isinstance(value, str):
        pairs = [part.partition("=") for part in value.split(",") if part.strip()]
        if not all(equals for _, equals, _ in pairs):
            raise ValueError('expected "name=value, name=value" or a JSON object')
        value = {name.strip(): _scalar(text.strip()) for name, _, text in pairs}
    if not isinstance(value, Mapping):
        raise ValueError("expected a table of names and values")
    return {str(name): item for name, item in value.items()}


def _scalar(text: str) -> object:
    words = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False, "none": None}
    if text.lower() in words:
        return words[text.lower()]
    if re.fullmatch(r"-?(0|[1-9]\d{0,17})(\.\d+)?", text):
        return json.loads(text)
    return text


def plain(value: object, depth: int = 0) -> object:
    """An option's value as JSON can hold it."""
    if depth > MAX_NESTING:
        raise ValueError(f"a value may be nested {MAX_NESTING} deep")
    if isinstance(value, Mapping):
        return {str(name): plain(item, depth + 1) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, depth + 1) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value if isinstance(value, bool | int | float | str | None) else str(value)
