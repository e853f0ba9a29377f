"""Checked access to a record's fields, whatever their letter case."""

import json
from typing import Any

from patchweave.errors import SampleError
from patchweave.samples import Part, Text

Fields = dict[str, Any]


def lowered(record: Any, what: str) -> Fields:
    if not isinstance(record, dict):
        raise SampleError("record", f"{what} must be an object with named fields, not {record!r:.40}")
    return {name.strip().lower(): value for name, value in record.items()}


def as_list(value: Any, what: str) -> list[Any]:
    """CSV and some Parquet files hold lists as JSON text."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        try:
            value = json.loads(value)
        except ValueError:
            raise SampleError("record", f"{what} is not a valid JSON list") from None
    if not isinstance(value, list):
        raise SampleError("record", f"{what} must be a list, not {value!r:.40}")
    return value


def one_or_many(value: Any) -> list[Any]:
    if value is None or value == "":
        return []
    return as_list(value, "the list") if isinstance(value, list) or str(value)[:2] in ('["', "[]", "[[") else [value]


def as_text(value: Any, what: str) -> str:
    if not isinstance(value, str):
        raise SampleError("record", f"{what} must be text, not {value!r:.40}")
    return value


def add_text(parts: list[Part], text: str, separator: str = "") -> None:
    """Neighbouring texts are one text, so that they are tokenised as they read."""
    if text and parts and isinstance(last := parts[-1], Text):
        parts[-1] = Text(last.text + separator + text)
    elif text:
        parts.append(Text(text))
