"""A record's fields, found whatever their letter case, with an account of those that no reader took."""

import functools
import re
from collections.abc import Iterable, Iterator
from typing import Any

from patchweave.errors import SampleError
from patchweave.sources.names import public_name, quoted


class CsvRow(dict[str, Any]):
    """A record whose values were all saved as text, so that one which looks like a list is one."""


@functools.lru_cache(maxsize=4096)
def plain(name: str) -> str:
    """Return a field's name without letter case, spaces, hyphens or underscores."""
    return re.sub(r"[\s_-]", "", name.lower())


_public = functools.lru_cache(maxsize=4096)(public_name)


class Fields:
    """The fields of a record, or of an object inside one. A null, or the NaN that pandas writes, is no value."""

    __slots__ = ("_nested", "_path", "_record", "_spellings", "_unused", "is_csv")

    def __init__(self, record: Any, what: str = "a record", path: str = "") -> None:
        if not isinstance(record, dict):
            raise SampleError("record", f"{what} must be an object with named fields, not {quoted(record)}")
        self._record, self._path = record, path
        self._unused = {name: value for name, value in record.items() if value is not None and value == value}
        self._spellings: dict[str, str] = {}
        for name in self._unused:
            self._spellings.setdefault(plain(name), name)
        self._nested: list[Fields] = []
        self.is_csv = isinstance(record, CsvRow)

    def __iter__(self) -> Iterator[str]:
        """Yield the plain names of the fields that have a value, in the record's order."""
        return iter(self._spellings)

    def first(self, *names: str) -> str:
        """Return the first of these plain names that has a value, or an empty string."""
        for name in names:
            if name in self._spellings:
                return name
        return ""

    def declares(self, *names: str) -> bool:
        """Whether the record has one of these fields, even without a value."""
        return any(plain(name) in names for name in self._record)

    def peek(self, name: str) -> Any:
        """Return a field's value without counting it as used."""
        return self._record[self._spellings[name]] if name in self._spellings else None

    def take(self, *names: str) -> Any:
        """Return the value of the first of these fields that has one, and count that field as used."""
        for name in names:
            if name in self._spellings:
                self._unused.pop(self._spellings[name], None)
                return self._record[self._spellings[name]]
        return None

    def spelling(self, name: str) -> str:
        """Return a field's name as the record has it, after the names of the fields that it lies in."""
        return self._path + _public(self._spellings.get(name, name))

    def names(self) -> str:
        """List the fields for a message."""
        return f"{list(map(public_name, self._record))!r:.200}"

    def inside(self, name: str, value: Any) -> "Fields":
        """Return the fields of an object found under the field `name`. Those that go unused count for this record."""
        path = self.spelling(name)
        nested = Fields(value, f"each entry of {path}", f"{path}.")
        self._nested.append(nested)
        return nested

    def unused(self, kept: Iterable[str] = ()) -> dict[str, Any]:
        """Return the fields that were neither taken nor kept, by dotted name, each with one of its values."""
        found = {self._path + _public(name): value for name, value in self._unused.items()}
        for nested in self._nested:
            found.update(nested.unused() if nested._unused or nested._nested else ())
        prefixes = tuple(f"{plain(name)}." for name in kept)
        return {n: v for n, v in found.items() if not f"{plain(n)}.".startswith(prefixes)} if prefixes else found

    def kept(self, names: Iterable[str]) -> dict[str, Any]:
        """Return the values of the fields that the user asked for. A dotted name reaches into objects and lists."""
        return {name: value for name in names for value in _values_at(self._record, name)}


def _values_at(value: Any, path: str) -> list[Any]:
    """Return the one value at a dotted path, in a list that is empty if there is none."""
    if isinstance(value, list):
        found = [_values_at(entry, path) for entry in value]
        return [[one[0] if one else None for one in found]] if any(found) else []
    if not isinstance(value, dict):
        return []
    if path in value:
        return [value[path]]
    by_plain_name = {plain(name): inner for name, inner in value.items()}
    if plain(path) in by_plain_name:
        return [by_plain_name[plain(path)]]
    first, _, rest = path.partition(".")
    return _values_at(by_plain_name.get(plain(first)), rest) if rest else []
