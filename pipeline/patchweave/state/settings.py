"""Tells whether a build's settings are those that its dataset was made with."""

from collections.abc import Iterator
from typing import Any

import msgspec

from patchweave.config.settings import DatasetSettings
from patchweave.shards.description import Description

# The same weights or tokenizer may come under another name, so their hashes stand for them.
_HASHED = {"weights": "weights_sha256", "tokenizer": "tokenizer_sha256"}
_MAY_CHANGE = ("format_version", "text_rules", "settings", *_HASHED.values())


def first_difference(built: Description, asked: Description) -> str | None:
    """Describe the setting that stops `asked` from adding to `built`, if there is one."""
    old, new = map(_comparable, (built, asked))
    # The user's own words first: another store also gives other weights, and is the better thing to name.
    for name in dict.fromkeys(["model", "store", "patch", "seed", "width", *DatasetSettings.__struct_fields__, *new]):
        if name in old and any(_differences(old[name], new.get(name))):
            if name in _HASHED:
                return f"{name} {built.settings[name]}, and this run's {asked.settings[name]} has other content"
            return f"{name} {old[name]}, and this run has {name} {new.get(name)}"
    return None


def _comparable(description: Description) -> dict[str, Any]:
    """Flatten a description, as JSON gives it. A setting that is newer than the dataset has its default."""
    defaults, values = (msgspec.json.decode(msgspec.json.encode(r)) for r in (DatasetSettings(), description))
    flat = defaults | values["settings"] | {name: value for name, value in values.items() if name not in _MAY_CHANGE}
    return dict(flat | {name: values[digest] for name, digest in _HASHED.items()})


def _differences(old: Any, new: Any) -> Iterator[bool]:
    """Compare two JSON values, leaving out the keys that only one release knows."""
    if isinstance(old, dict) and isinstance(new, dict):
        old, new = ([record[key] for key in old if key in new] for record in (old, new))
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for pair in zip(old, new, strict=True):
            yield from _differences(*pair)
    else:
        yield bool(old != new)
