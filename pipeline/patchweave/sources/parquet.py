"""Parquet manifests. Row groups that hold media bytes are listed by workers, so that the driver never reads those."""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq
from msgspec.structs import replace

from patchweave.config.settings import SourceSettings
from patchweave.errors import UsageError
from patchweave.samples import Blob, Sample
from patchweave.sources.listing import Listing, with_blobs
from patchweave.sources.locate import Locator
from patchweave.sources.records import samples_from
from patchweave.storage.streams import open_stream


def open_parquet(stream: IO[bytes]) -> Any:
    return pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)


def read_parquet(file: Blob, options: SourceSettings) -> Iterator[Sample | Listing]:
    with _reading(file) as parquet:
        metadata = parquet.metadata
        embeds = any(c.physical_type == "BYTE_ARRAY" and c.logical_type.type == "NONE" for c in parquet.schema)
    first_row = 0
    for group in range(metadata.num_row_groups):
        read = functools.partial(_read_group, file, options, group, first_row, embeds)
        yield from [Listing(read, metadata.row_group(group).total_byte_size)] if embeds else read()
        first_row += metadata.row_group(group).num_rows


@contextlib.contextmanager
def _reading(file: Blob) -> Iterator[Any]:
    try:
        with open_stream(file.location, file.size) as stream:
            yield open_parquet(stream)
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise UsageError(f"{file.name} is not a readable Parquet file: {error}") from None


def _read_group(file: Blob, options: SourceSettings, group: int, first_row: int, embeds: bool) -> Iterator[Sample]:
    locator = Locator(file.location.rpartition("/")[0], options)
    with _reading(file) as parquet:
        batches = parquet.iter_batches(32 if embeds else 1024, [group], use_threads=False)
        for row, record in enumerate(itertools.chain.from_iterable(batch.to_pylist() for batch in batches)):
            origin = f"{file.name}, row {first_row + row + 1}"
            if embeds:
                record = with_blobs(record, (group, row), functools.partial(_embedded, file, first_row + row))
            yield from samples_from(origin, record, locator)


def _embedded(file: Blob, row: int, path: tuple[str | int, ...], value: Any) -> Blob | None:
    if not isinstance(value, bytes):
        return None
    return replace(file, name=f"{file.name}/{row}", size=len(value), inner=path)
