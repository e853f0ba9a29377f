"""Checks the values in a record, and undoes the forms that containers give them."""

import itertools
import json
import re
from collections.abc import Iterable
from typing import Any

from patchweave.errors import SampleError
from patchweave.samples import Part, Text
from patchweave.sources.names import quoted

MAX_DEPTH = 64
TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep"
NOT_TEXT = "is not UTF-8 text; save it as UTF-8, or name its encoding with --encoding (utf-16, cp1252...)"

_LIST_AS_TEXT = re.compile(r"""\[\s*(?:\]|(?:["'{\[]|null|None).*["'}\]le]\s*+,?\s*+\])\s*+""", re.DOTALL)


def parse_json(text: str | bytes, what: str = "") -> Any:
    """Parse JSON of at most MAX_DEPTH levels. `what` names the field that holds it, for the message."""
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        cause = f"malformed JSON: {error.msg} at column {error.colno}"
    except RecursionError:
        raise SampleError("limit", TOO_DEEP) from None
    except ValueError:
        cause = "malformed JSON: it holds a huge number or is not UTF-8"
    else:
        if isinstance(text, bytes) or text.count("[") + text.count("{") > MAX_DEPTH:
            refuse_deep(value)
        return value
    raise SampleError("record", f"{what} holds {cause}" if what else cause)


def parse_record(text: str | bytes) -> Any:
    """Parse one record's JSON. A fault is returned, not raised, so that it costs only that record."""
    try:
        return parse_json(text)
    except SampleError as error:
        return error


def refuse_deep(value: Any) -> None:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        nested = [one.values() if type(one) is dict else one for one in level if type(one) in (dict, list)]
        if not nested:
            return
        level = list(itertools.chain.from_iterable(nested))
    raise SampleError("limit", TOO_DEEP)


def is_list_as_text(value: Any) -> bool:
    """Whether text is a list of texts or objects, as JSON or Python writes one."""
    return isinstance(value, str) and value.startswith("[") and bool(_LIST_AS_TEXT.fullmatch(value))


def as_list(value: Any, what: str) -> list[Any]:
    """Return a list, also from JSON text in a cell or from the struct of lists that `datasets` makes of structs."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = parse_json(value, what)
    if _is_columns(value) and len(set(map(len, value.values()))) == 1:
        rows = zip(*value.values(), strict=True)
        return [{name: cell for name, cell in zip(value, row, strict=True) if cell is not None} for row in rows]
    if not isinstance(value, list):
        raise SampleError("record", f"{what} must be a list, not {quoted(value)}")
    return value


def one_or_many(value: Any, what: str) -> list[Any]:
    """Return the entries of a field that holds one value or a list, without those that stand for nothing."""
    if value is None:
        return []
    is_list = isinstance(value, list) or is_list_as_text(value) or _is_columns(value)
    return [one for one in (as_list(value, what) if is_list else [value]) if not is_absent(one)]


def is_absent(value: Any) -> bool:
    """Whether a value is null, empty text, or the struct of nulls that Arrow makes of an absent file."""
    return all(inner is None for inner in value.values()) if isinstance(value, dict) else value is None or value == ""


def as_text(value: Any, what: str) -> str:
    if not isinstance(value, str):
        raise SampleError("record", f"{what} must be text, not {quoted(value)}")
    return value


def as_flag(value: Any) -> bool | None:
    """Read true, false, 1 or 0, also from a cell's text. Return None for any other value."""
    words = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
    return words.get(str(value).strip().lower()) if isinstance(value, str | int | float) else None


def joined(pieces: Iterable[str | Part], separator: str = "") -> tuple[Part, ...]:
    """Make parts of texts and items. Neighbouring texts become one, so that they are tokenised as they read."""
    parts: list[Part] = []
    plain = filter(None, (piece.text if isinstance(piece, Text) else piece for piece in pieces))
    for is_text, run in itertools.groupby(plain, lambda piece: isinstance(piece, str)):
        neighbours: list[Any] = list(run)
        parts += [Text(separator.join(neighbours))] if is_text else neighbours
    return tuple(parts)


def _is_columns(value: Any) -> bool:
    return isinstance(value, dict) and bool(value) and all(isinstance(column, list) for column in value.values())
