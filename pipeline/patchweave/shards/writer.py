"""Writes one shard's files into staging, hashing them on the way."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash
from numpy.typing import NDArray

from patchweave.options import Store
from patchweave.shards import schema
from patchweave.shards.manifest import Description, Shard, ShardFile, shard_name
from patchweave.shards.schema import Payload
from patchweave.storage import files

_BATCH_BYTES = 2**22
_SLICE_BYTES = 2**23
_IPC = pa.ipc.IpcWriteOptions(allow_64bit=True)

Staged = dict[str, str]  # from a path in the dataset to the local file that will take it


class _Sink:
    closed = False

    def __init__(self, root: str) -> None:
        self.path = files.staging_path(root)
        self._file = open(self.path, "wb", buffering=2**16)  # noqa: SIM115
        self._hash, self._size = xxhash.xxh3_128(), 0
        self.after_slice: Callable[[], None] | None = None

    def write(self, data: Any) -> None:
        view = memoryview(data)
        for start in range(0, len(view), _SLICE_BYTES):
            piece = view[start : start + _SLICE_BYTES]
            self._hash.update(piece)
            self._file.write(piece)
            if self.after_slice:
                self.after_slice()
                self.write_behind()
        self._size += len(view)

    def write_behind(self) -> None:
        """Start the disk on what is there, so that the final sync has little to wait for, and recycle its pages."""
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def finish(self, path: str) -> ShardFile:
        self._file.close()
        return ShardFile(path, self._size, self._hash.hexdigest())

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()
        files.remove(self.path)


class MediaWriter:
    def __init__(self, root: str, store: Store, width: int) -> None:
        self.rows = 0
        self._store, self._width, self._schema = store, width, schema.media_schema(store, width)
        self.sink = _Sink(root)
        self._writer = pa.ipc.new_file(pa.PythonFile(self.sink, "w"), self._schema, options=_IPC)
        self._buffer = np.empty(_BATCH_BYTES, np.uint8)
        self._records: list[schema.ItemRecord] = []
        self._ends = [0]  # in bytes, or for `encoded` in files
        self._file_ends = [0]

    def add(self, record: schema.ItemRecord, payload: Payload) -> int:
        """Returns the item's row. Small items share a batch; a large one is written from where it lies."""
        size = len(payload.data)
        if self._used + size > _BATCH_BYTES:
            self._flush(self._buffer)
        used = self._used
        self._records.append(record)
        self._file_ends += [used + end for end in payload.file_ends or (size,)]
        self._ends.append(len(self._file_ends) - 1 if self._store == "encoded" else used + size)
        if size > _BATCH_BYTES:
            self.sink.after_slice = payload.release
            self._flush(payload.data)
            self.sink.after_slice = None
        else:
            self._buffer[used : used + size] = payload.data
        self.rows += 1
        return self.rows - 1

    def finish(self, path: str) -> ShardFile:
        self._flush(self._buffer)
        self._writer.close()
        return self.sink.finish(path)

    @property
    def _used(self) -> int:
        return self._file_ends[-1]

    def _flush(self, data: NDArray[np.uint8]) -> None:
        if not self._records:
            return
        ends, data = np.array(self._ends, np.int64), data[: self._used]
        if self._store == "encoded":
            buffers = [None, pa.py_buffer(np.array(self._file_ends, np.int64)), pa.py_buffer(data)]
            entries = pa.Array.from_buffers(pa.large_binary(), len(self._file_ends) - 1, buffers)
        else:
            values = data.view(schema.value_type(self._store))
            entries = pa.FixedSizeListArray.from_arrays(as_arrow(values), self._width)
            ends //= self._width * values.itemsize
        columns = [
            pa.array([getattr(r, name) for r in self._records], kind) for name, kind in schema.ITEM_FIELDS.items()
        ]
        arrays = pa.LargeListArray.from_arrays(as_arrow(ends), entries)
        self._writer.write_batch(pa.RecordBatch.from_arrays([*columns, arrays], schema=self._schema))
        self.sink.write_behind()
        self._records, self._ends, self._file_ends = [], [0], [0]


def as_arrow(values: NDArray[Any]) -> Any:
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, pa.py_buffer(values)])


class ShardWriter:
    def __init__(self, root: str, description: Description, cleanup: contextlib.ExitStack) -> None:
        self._root, self._cleanup = root, cleanup
        self.media = MediaWriter(root, description.store, description.width)
        cleanup.callback(self.media.sink.discard)
        self._ids: list[str] = []
        self._values = {name: bytearray() for name in schema.POSITION_COLUMNS | schema.ITEM_COLUMNS}
        self._ends: dict[str, list[int]] = {name: [0] for name in self._values}

    def add_sample(self, sample_id: str, columns: Mapping[str, Any]) -> None:
        """Each column is a buffer of that column's type."""
        self._ids.append(sample_id)
        for name, values in self._values.items():
            values.extend(memoryview(columns[name]))
            self._ends[name].append(len(values))

    def finish(self, number: int, revision: int, budget: Any) -> tuple[Shard, Staged]:
        name = shard_name(number, revision)
        columns = [pa.array(self._ids, pa.string())]
        for column, dtype in (schema.POSITION_COLUMNS | schema.ITEM_COLUMNS).items():
            values = np.frombuffer(self._values[column], dtype)
            ends = np.array(self._ends[column], np.int64) // values.itemsize
            columns.append(pa.LargeListArray.from_arrays(as_arrow(ends), as_arrow(values)))
        samples_sink, budget_sink = self._sink(), self._sink()
        with pa.ipc.new_file(pa.PythonFile(samples_sink, "w"), schema.SAMPLES, options=_IPC) as writer:
            writer.write_batch(pa.RecordBatch.from_arrays(columns, schema=schema.SAMPLES))
        parquet = pa.BufferOutputStream()
        pq.write_table(budget, parquet)
        budget_sink.write(parquet.getvalue())
        written = {
            "samples": samples_sink.finish(f"samples/{name}.arrow"),
            "media": self.media.finish(f"media/{name}.arrow"),
            "budget": budget_sink.finish(f"budget/{name}.parquet"),
        }
        sinks = (samples_sink, self.media.sink, budget_sink)
        staged = {file.path: sink.path for file, sink in zip(written.values(), sinks, strict=True)}
        return Shard(number, revision, len(budget), len(self._ids), self.media.rows, written), staged

    def _sink(self) -> _Sink:
        sink = _Sink(self._root)
        self._cleanup.callback(sink.discard)
        return sink


@contextlib.contextmanager
def writing_shard(root: str, description: Description) -> Iterator[ShardWriter]:
    """Leaves nothing in staging if the block fails."""
    with files.writing_to(root), contextlib.ExitStack() as cleanup:
        yield ShardWriter(root, description, cleanup)
        cleanup.pop_all()
