"""Files that hold media are listed by workers, which return samples that only point at the bytes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from patchweave.samples import Blob, Sample


@dataclass(frozen=True, slots=True)
class Listing:
    read: Callable[[], Iterator[Sample]]  # picklable
    size_bytes: int


def read_listing(_job: Any, listing: Listing) -> list[Sample]:
    """As a worker's task."""
    return list(listing.read())


def with_blobs(value: Any, path: tuple[str | int, ...], as_blob: Callable[[Any, Any], Blob | None]) -> Any:
    """A record with each embedded file replaced by a reference to it."""
    if isinstance(value, dict):
        return {key: with_blobs(inner, (*path, key), as_blob) for key, inner in value.items()}
    if isinstance(value, list):
        return [with_blobs(inner, (*path, index), as_blob) for index, inner in enumerate(value)]
    return as_blob(path, value) or value
