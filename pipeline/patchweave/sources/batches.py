"""Hands the records of a file that only reads forwards to workers, who look for their media and make the samples."""

import functools
import pickle
from collections.abc import Iterable, Iterator, Sequence

from patchweave.samples import Blob, Sample
from patchweave.sources.listing import Listing
from patchweave.sources.locate import Locator
from patchweave.sources.records import samples_from
from patchweave.sources.text_files import Record

_BATCH_BYTES = 2**18


def in_batches(records: Iterable[Record], file: Blob, locator: Locator, used: Sequence[str] = ()) -> Iterator[Listing]:
    """Yield listings that carry parsed records. `used` names the fields that the caller has read."""
    remaining = map(pickle.dumps, records)
    while True:
        batch, size = [], 0
        while size < _BATCH_BYTES and (record := next(remaining, None)):
            batch.append(record)
            size += len(record)
        if not batch:
            return
        yield Listing(functools.partial(_read, batch, file, locator, used), size)


def _read(batch: list[bytes], file: Blob, locator: Locator, used: Sequence[str]) -> Iterator[Sample]:
    for origin, record in map(pickle.loads, batch):
        yield from samples_from(origin, record, locator, used=used)
