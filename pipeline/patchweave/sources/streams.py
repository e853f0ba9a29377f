"""Records that come one at a time: from standard input, a Python iterable or a `datasets` dataset."""

import io
import os
import sys
import uuid
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import ExifTags, Image, ImageFile

from patchweave.config.settings import Settings
from patchweave.errors import SampleError
from patchweave.samples import Sample
from patchweave.sources.arrow_files import restorer, rows_of
from patchweave.sources.finishing import finisher
from patchweave.sources.json_lines import records_in_lines
from patchweave.sources.locate import Locator
from patchweave.sources.records import samples_from
from patchweave.sources.tables import refuse_unknown_format
from patchweave.sources.text_files import Record
from patchweave.sources.values import MAX_DEPTH, TOO_DEEP

STREAM = "stream"  # the source and the container of every stream's samples
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


def read_stream(records: Iterable[Any], settings: Settings) -> Iterator[Sample]:
    """Yield the samples of an iterable's records, taking the next record only when it is needed."""
    return _samples(((f"record {number}", record) for number, record in enumerate(_records(records), 1)), settings)


def read_stdin(settings: Settings) -> Iterator[Sample]:
    """Yield the samples of the JSON Lines on standard input, as the lines come."""
    with open(sys.stdin.fileno(), encoding=settings.sources.encoding, errors="surrogateescape", closefd=False) as text:
        yield from _samples(records_in_lines(text, "stdin", settings.sources.max_record_bytes), settings)


def read_record(record: Any, settings: Settings) -> list[Sample]:
    """Return the samples of one record: usually one, or one for each of its captions."""
    return list(_samples([("the record", _as_record(record))], settings, run=STREAM))


def _samples(records: Iterable[Record], settings: Settings, run: str = "") -> Iterator[Sample]:
    refuse_unknown_format(settings)
    locator, finish = (
        Locator(os.getcwd(), settings),
        finisher(settings, STREAM, STREAM, "stream", run or uuid.uuid4().hex),
    )
    return (finish(sample) for origin, record in records for sample in samples_from(origin, record, locator))


def _records(records: Any) -> Iterator[Any]:
    datasets = sys.modules.get("datasets")  # only a caller who has imported it can have one of its datasets
    is_table = datasets and isinstance(records, datasets.Dataset)
    if not (is_table or (datasets and isinstance(records, datasets.IterableDataset))):
        yield from map(_as_record, records)
    elif records.features is None or (is_table and records.format["type"] == "custom"):
        yield from (_as_record(record, keeps_nulls=False) for record in records)  # only its own functions know its rows
    else:
        for table in records.with_format("arrow").iter(batch_size=32 if is_table else 1):  # which decodes no image
            yield from _table_records(table)


def _table_records(table: pa.Table) -> Iterator[Any]:
    restore = restorer(table.schema, lambda data, _: data)
    return (restore(row, ()) for row in rows_of(table))


def _as_record(record: Any, keeps_nulls: bool = True) -> Any:
    try:
        return _plain(record, 0, keeps_nulls)
    except SampleError as error:
        return error


def _plain(value: Any, depth: int, keeps_nulls: bool) -> Any:
    """Copy a value as JSON would hold it, with bytes for each picture."""
    if value is None or type(value) in (str, int, float, bool, bytes):
        return value
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Image.Image):
        return _file_of(value)
    if isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim > 1:
        raise SampleError("unsupported", "an array of pixels has no colour model; give PIL.Image.fromarray(array)")
    if isinstance(value, Mapping | list | tuple | np.ndarray):
        if depth >= MAX_DEPTH:
            raise SampleError("limit", TOO_DEEP)
        if not isinstance(value, Mapping):
            return [_plain(entry, depth + 1, keeps_nulls) for entry in value]
        present = ((name, one) for name, one in value.items() if one is not None or keeps_nulls or not depth)
        return {str(name): _plain(one, depth + 1, keeps_nulls) for name, one in present}
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    return (
        os.fspath(value) if isinstance(value, os.PathLike) else str.__str__(value) if isinstance(value, str) else value
    )


def _file_of(image: Image.Image) -> bytes:
    """Return the file that a picture was opened from if its pixels are still unread, or else a lossless one."""
    saved = io.BytesIO()
    try:
        if isinstance(image, ImageFile.ImageFile) and image.tile and image.fp and image.tell() == 0:
            image.fp.seek(0)
            return image.fp.read()
        upright = Image.Exif()
        upright[ExifTags.Base.Orientation] = image.getexif().get(ExifTags.Base.Orientation, 1)
        colours = image if image.mode in (*_PNG_MODES, "CMYK", "F", "I") else image.convert("RGBA")
        kind = "PNG" if colours.mode in _PNG_MODES else "TIFF"
        colours.save(saved, kind, compress_level=1, exif=upright, icc_profile=image.info.get("icc_profile"))
    except Exception as error:  # Pillow raises many types for a closed or damaged picture
        raise SampleError("damaged", f"its picture cannot be read ({type(error).__name__})") from None
    return saved.getvalue()
