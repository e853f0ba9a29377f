"""Listings: stretches of a source that a worker reads, returning samples that only point at the media's bytes."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from patchweave.samples import Sample


@dataclasses.dataclass(frozen=True, slots=True)
class Listing:
    read: Callable[[], Iterable[Sample]]  # picklable
    size_bytes: int = 0  # that it has to read, roughly


Found = Iterator[Sample | Listing]


def read_listing(_job: Any, listing: Listing) -> list[Sample]:
    """Read a listing, as a worker's task."""
    return list(listing.read())


def samples_of(found: Iterable[Sample | Listing]) -> Iterator[Sample]:
    """Read every listing in this process."""
    for entry in found:
        yield from entry.read() if isinstance(entry, Listing) else (entry,)


def changed(entry: Listing, change: Callable[[Sample], Sample]) -> Listing:
    """Return a listing that applies a picklable function to each of its samples."""
    return dataclasses.replace(entry, read=functools.partial(_read_changed, entry.read, change))


def _read_changed(read: Callable[[], Iterable[Sample]], change: Callable[[Sample], Sample]) -> Iterator[Sample]:
    return map(change, read())
