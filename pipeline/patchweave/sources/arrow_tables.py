"""Lists a Parquet or Arrow table in stretches of rows, so that the driver reads nothing but its footer."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import xxhash
from msgspec.structs import replace

from patchweave.samples import Blob, Sample
from patchweave.sources.arrow_files import Path, open_arrow_file, restorer, rows_of
from patchweave.sources.fields import plain
from patchweave.sources.listing import Listing
from patchweave.sources.locate import Locator
from patchweave.sources.records import samples_from

_LISTING_ROWS, _LISTING_BYTES = 2**13, 2**26


class _Stretch(NamedTuple):
    group: int
    rows: range  # within the group
    rows_before: int  # the group


def read_arrow_table(file: Blob, locator: Locator) -> Iterator[Listing]:
    with open_arrow_file(file) as table:
        groups = table.groups

    def listing() -> Listing:
        read = functools.partial(_read, file, locator, stretches)
        # Dictionary encoding can make a row all but weightless in the file, but not to read.
        return Listing(read, max(size, 200 * rows))

    stretches: list[_Stretch] = []
    rows_before = rows = size = 0
    for group, (group_rows, group_bytes) in enumerate(groups):
        step = max(_LISTING_ROWS, group_rows // 64)  # each stretch of a group has to pass the rows before it
        for start in range(0, group_rows, step):
            taken = range(start, min(group_rows, start + step))
            stretches.append(_Stretch(group, taken, rows_before))
            rows, size = rows + len(taken), size + group_bytes * len(taken) // group_rows
            if rows >= _LISTING_ROWS or size >= _LISTING_BYTES:
                yield listing()
                stretches, rows, size = [], 0, 0
        rows_before += group_rows
    if stretches:
        yield listing()


def _read(file: Blob, locator: Locator, stretches: list[_Stretch]) -> Iterator[Sample]:
    with open_arrow_file(file) as table:
        kept = [name for name in table.schema.names if plain(name) in map(plain, locator.keep)]
        restore = restorer(table.schema, functools.partial(_embedded, file), kept)
        for group, wanted, rows_before in stretches:
            stop = 0
            for batch in table.batches(group):
                start, stop = stop, stop + len(batch)
                first, last = max(start, wanted.start), min(stop, wanted.stop)
                for row, values in enumerate(
                    rows_of(batch.slice(first - start, last - first)) if first < last else (), first
                ):
                    origin = f"{file.name}, row {rows_before + row + 1}"
                    yield from samples_from(origin, restore(values, (group, row)), locator)
                if stop >= wanted.stop:
                    break


def _embedded(file: Blob, data: bytes, path: Path) -> Blob:
    digest = xxhash.xxh3_64_intdigest(data)
    return replace(file, name=f"{file.name}/{digest:016x}", size=len(data), inner=path, content_hash=digest)
