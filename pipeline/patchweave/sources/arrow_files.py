"""Opens a Parquet or Arrow file as groups of rows, and turns Arrow's values back into the records that were saved."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from patchweave.errors import SampleError, SourceError
from patchweave.samples import Blob
from patchweave.sources.values import parse_json
from patchweave.storage import files
from patchweave.storage.streams import open_stream

Path = tuple[str | int, ...]
Embed = Callable[[bytes, Path], Any]  # what takes the place of the binary value at a path
_Restore = Callable[[Any, Path], Any]

_BATCH_BYTES = 2**22


class ArrowFile(NamedTuple):
    schema: Any
    groups: list[tuple[int, int]]  # the rows and bytes of each
    batches: Callable[[int], Iterable[Any]]  # of one group

    @property
    def holds_files(self) -> bool:
        return any("binary" in str(kind) for kind in self.schema.types)


@contextlib.contextmanager
def open_arrow_file(file: Blob) -> Iterator[ArrowFile]:
    is_parquet = file.location.lower().endswith(".parquet")
    try:
        if is_parquet:
            with open_stream(file.location, file.size, etag=file.etag) as stream:
                yield _parquet(pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False))
        else:
            with files.local_copy(file.location, file.etag) as path, pa.memory_map(path) as mapped:
                yield _ipc(mapped)
    except (pa.ArrowException, OSError, UnicodeError, OverflowError) as error:
        raise SourceError(
            f"{file.name} is not a readable {'Parquet' if is_parquet else 'Arrow'} file: {error}"
        ) from None


def _parquet(parquet: Any) -> ArrowFile:
    described = map(parquet.metadata.row_group, range(parquet.metadata.num_row_groups))
    groups = [(group.num_rows, group.total_byte_size) for group in described]
    if sum(rows for rows, _ in groups) != parquet.metadata.num_rows:
        raise pa.ArrowInvalid("its groups of rows do not add up")

    def batches(group: int) -> Iterable[Any]:
        left = groups[group][0]
        for batch in parquet.iter_batches(_batch_rows(*groups[group]), [group], use_threads=False):
            left -= len(batch)
            yield batch
        if left:
            raise pa.ArrowInvalid("a group has fewer rows than it states")

    return ArrowFile(parquet.schema_arrow, groups, batches)


def _ipc(mapped: Any) -> ArrowFile:
    is_stream = mapped.read_at(6, 0) != b"ARROW1"  # `datasets` saves streams
    table = (pa.ipc.open_stream if is_stream else pa.ipc.open_file)(mapped).read_all()
    # Arrow takes a cut between batches for the end, and so it does zeros in place of a batch's length.
    if is_stream and (mapped.tell(), mapped.read_at(8, mapped.tell() - 8)) != (mapped.size(), b"\xff" * 4 + bytes(4)):
        raise pa.ArrowInvalid("it does not end with its end marker")
    table.validate()
    whole = table.to_batches()
    groups = [(len(batch), batch.get_total_buffer_size()) for batch in whole]
    if any(rows > 8 * size for rows, size in groups):  # without a column of values, any count is valid to Arrow
        raise pa.ArrowInvalid("it states more rows than it has data for")

    def batches(group: int) -> Iterable[Any]:
        whole[group].validate(full=True)  # Arrow trusts a file's offsets, and would read beyond it
        step = _batch_rows(*groups[group])
        return (whole[group].slice(start, step) for start in range(0, len(whole[group]), step))

    return ArrowFile(table.schema, groups, batches)


def _batch_rows(rows: int, size_bytes: int) -> int:
    return max(1, min(1024, rows * _BATCH_BYTES // max(1, size_bytes)))


def restorer(schema: Any, embed: Embed, kept: Sequence[str] = ()) -> Callable[[dict[str, Any], Path], Any]:
    """Return a function from a row to its record, or to the SampleError that says why it has none.

    It parses values of the JSON type, drops the nulls that Arrow gives to absent keys, and passes binary values to
    `embed`, except in the `kept` columns.
    """
    columns = _restorers(
        schema, lambda data, path: data if kept and not set(kept).isdisjoint(path) else embed(data, path)
    )

    def restore(row: dict[str, Any], path: Path) -> Any:
        try:
            return row | {name: undo(row[name], (*path, name)) for name, undo in columns if row[name] is not None}
        except SampleError as error:
            return error

    return restore


def _restorers(fields: Iterable[Any], embed: Embed) -> list[tuple[str, _Restore]]:
    return [(field.name, undo) for field in fields if (undo := _restorer(field.type, embed))]


def _restorer(kind: Any, embed: Embed) -> _Restore | None:
    """Return what restores a value of an Arrow type, or None if its values need nothing."""
    if isinstance(kind, pa.JsonType):
        return lambda text, path: parse_json(text, str(path[-1]))
    if pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or pa.types.is_binary_view(kind):
        return embed
    if pa.types.is_struct(kind):
        return functools.partial(_restore_struct, _restorers(kind, embed))
    if pa.types.is_map(kind):
        undo_item = _restorer(kind.item_type, embed) or (lambda value, _: value)
        return lambda pairs, path: {str(k): v and undo_item(v, (*path, i, 1)) for i, (k, v) in enumerate(pairs)}
    if pa.types.is_dictionary(kind):
        return _restorer(kind.value_type, embed)
    if pa.types.is_nested(kind) and hasattr(kind, "value_type") and (undo := _restorer(kind.value_type, embed)):
        return lambda values, path: [v if v is None else undo(v, (*path, i)) for i, v in enumerate(values)]
    return None


def _restore_struct(inner: list[tuple[str, _Restore]], value: dict[str, Any], path: Path) -> dict[str, Any]:
    present = {name: one for name, one in value.items() if one is not None}
    return present | {name: undo(present[name], (*path, name)) for name, undo in inner if name in present}


def rows_of(batch: Any) -> list[dict[str, Any]]:
    try:
        return list(batch.to_pylist())
    except (ValueError, KeyError) as error:  # a struct with two fields of one name, or an unknown time zone
        raise pa.ArrowInvalid(str(error)) from None
