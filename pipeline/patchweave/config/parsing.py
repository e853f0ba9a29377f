"""Turns flags, YAML and keyword arguments into checked settings."""

import codecs
import difflib
import itertools
import math
import os
import re
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, get_args, get_origin, get_type_hints

import msgspec
import yaml

from patchweave.config.settings import Help, Location, Settings
from patchweave.errors import UsageError


class Field(NamedTuple):
    """One setting, as the records in `settings.py` declare it."""

    record: str
    type: Any
    help: Help | None

    @property
    def choices(self) -> tuple[str, ...]:
        """The words that the setting takes, if it takes only words."""
        first = self.type if get_origin(self.type) is Literal else next(iter(get_args(self.type)), None)
        return get_args(first) if get_origin(first) is Literal else ()


FIELDS = {
    name: Field(group, get_type_hints(record)[name], next((a for a in get_args(hint) if isinstance(a, Help)), None))
    for group, record in Settings.__annotations__.items()
    for name, hint in record.__annotations__.items()
}
COMPARABLE = ("model", "fps", "max_frames", "size", "context")  # `count` takes several values of each


def gather_settings(config: Location | None, given: Mapping[str, Any]) -> list[Settings]:
    """Lay `given` over the YAML file `config`, and return settings for each combination of listed values."""
    given = {name: value for name, value in given.items() if value is not None and value != ()}
    values = _read_config(config) if config else {}
    if given.keys() & {"fps", "frames"}:  # either replaces the file's way of sampling
        values = {name: value for name, value in values.items() if name not in ("fps", "frames")}
    values |= given
    several = {name: values[name] for name in COMPARABLE if isinstance(values.get(name), list | tuple)}
    choices = itertools.product(*(value or [None] for value in several.values()))
    return list(dict.fromkeys(parse_settings(values | dict(zip(several, one, strict=True))) for one in choices))


def gather_one(config: Location | None, given: Mapping[str, Any]) -> Settings:
    """Do as `gather_settings`, for the commands that take one value of each setting."""
    settings, *others = gather_settings(config, given)
    if others:
        raise UsageError(f"a dataset has one value of each of {', '.join(COMPARABLE)}; only count takes several")
    return settings


def parse_settings(values: Mapping[str, Any]) -> Settings:
    """Check settings by name and sort them into their records. None stands for a value that was not given."""
    records: dict[str, dict[str, Any]] = {group: {} for group in Settings.__struct_fields__}
    for key, value in values.items():
        name = str(key).replace("-", "_")
        if name not in FIELDS:
            close = difflib.get_close_matches(name.lower(), FIELDS, n=1)
            raise UsageError(f"unknown setting {name!r}" + (f"; did you mean {close[0]!r}?" if close else ""))
        if value is not None:
            records[FIELDS[name].record][name] = _parse_value(name, value)
    if str(records["job"].get("force_prune")).lower() == "true":
        records["job"]["prune"] = True
    if records["dataset"].keys() >= {"fps", "frames"}:
        raise UsageError("fps and frames are two ways to sample a video; give one of them")
    try:
        return msgspec.convert(records, Settings, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        problem, _, place = str(error).partition(" - at `$.")
        group, name, *_ = [*re.split(r"\W", place), ""]
        raise UsageError(f"{name} cannot be {records[group][name]!r}: {problem}" if name else problem) from None


def _parse_value(name: str, value: Any) -> Any:
    """Turn the ways in which people write a setting into the value that its record takes."""
    if isinstance(value, list | tuple):
        return [os.fspath(entry) if isinstance(entry, os.PathLike) else entry for entry in value]
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if choices := FIELDS[name].choices:
        value = str(value).strip().lower()
        if value not in choices:
            raise UsageError(f"{name} cannot be {value!r}: choose from {', '.join(choices)}")
    if name == "ray" and value is False:  # YAML reads `off` as false
        return "off"
    return _TEXT_PARSERS[name](value) if name in _TEXT_PARSERS and isinstance(value, str) else value


def _parse_size(text: str) -> str:
    if match := re.fullmatch(r"\s*(\d{1,5})\s*[xX*,]\s*(\d{1,5})\s*", text):
        side = round(math.sqrt(int(match[1]) * int(match[2])))
        raise UsageError(f"size is one number, the side of a square; for as many pixels as {text}, type --size {side}")
    return text


def _parse_encoding(text: str) -> str:
    try:
        "".encode(name := codecs.lookup(text).name)
    except (LookupError, ValueError):
        raise UsageError(f"encoding {text!r} is unknown; try utf-8, utf-16 or cp1252") from None
    return "utf-8-sig" if name == "utf-8" else text  # which also takes a byte-order mark


def parse_context(text: str) -> int:
    """Read a number of positions. `128k` is 131,072, as on model cards."""
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+(?=[km]))?)([km]?)", text.strip().lower())
    if not match:
        raise UsageError(f"context cannot be {text!r}: give a whole number such as 8192, 128k or 1M")
    return round(float(match[1]) * {"": 1, "k": 2**10, "m": 2**20}[match[2]])


def _parse_rate(text: str) -> float | str:
    if text.strip().lower() == "all":
        return "all"
    numerator, _, denominator = text.partition("/")
    try:
        rate = float(numerator) / float(denominator or 1)
    except (ValueError, ZeroDivisionError):
        rate = math.nan
    if not 0 < rate < math.inf:
        raise UsageError(f"fps cannot be {text!r}: give a positive number, a ratio such as 1/3, or all")
    return rate


def read_yaml(path: Location) -> dict[str, Any]:
    """Read a YAML file of `name: value` lines."""
    try:
        with open(path, "rb") as file:
            values = yaml.safe_load(file)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise UsageError(f"{path} is not valid YAML in UTF-8 or UTF-16: {error}") from None
    if not isinstance(values, dict | None):
        raise UsageError(f"{path} must hold lines of the form `name: value`")
    return {str(name).replace("-", "_"): value for name, value in (values or {}).items()}


def _read_config(path: Location) -> dict[str, Any]:
    """Read a YAML file of settings. A path in it is relative to the file, if something is there."""

    def anchored(value: Any) -> Any:
        if isinstance(value, list):
            return [anchored(entry) if isinstance(entry, str) else entry for entry in value]
        beside = os.path.join(os.path.dirname(path), value) if isinstance(value, str) and value else ""
        return os.path.abspath(beside) if os.path.exists(beside) else value

    values = read_yaml(path)
    return values | {
        name: anchored(values[name]) for name in ("model", "weights", "tokenizer", "media") if name in values
    }


_TEXT_PARSERS: dict[str, Callable[[str], Any]] = {
    "context": parse_context,
    "fps": _parse_rate,
    "size": _parse_size,
    "encoding": _parse_encoding,
    "media": lambda folder: [folder],
    "keep": lambda names: [name.strip() for name in names.split(",") if name.strip()],
    **dict.fromkeys(("store", "format"), lambda name: name.strip().lower()),
}
