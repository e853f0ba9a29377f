"""Writes a shard's files, hashing them on the way. A file counts only once a receipt or dataset.json lists it."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash
from numpy.typing import NDArray

from patchweave.samples import printable
from patchweave.shards import schema
from patchweave.shards.manifest import Shard, ShardFile, shard_name
from patchweave.storage import files
from patchweave.stores.arrays import as_arrow, column_of
from patchweave.stores.base import Store
from patchweave.stores.items import ItemRecord, Payload

_BATCH_BYTES = 2**22
_SLICE_BYTES = 2**23
_IPC = pa.ipc.IpcWriteOptions(allow_64bit=True)


class HashingFile:
    """A local file that takes its place in the dataset on `publish`."""

    closed = False

    def __init__(self, root: str, staged: str, file: Any) -> None:
        self._root, self._staged, self._file = root, staged, file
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

    def publish(self, path: str) -> ShardFile:
        """Move the file to `path`. The driver syncs it, so that the worker can go on to its next unit."""
        self._file.close()
        files.place(self._staged, f"{self._root}/{path}")
        return ShardFile(path, self._size, self._hash.hexdigest())


@contextlib.contextmanager
def new_file(root: str) -> Iterator[HashingFile]:
    """Open a file in staging, and remove it again unless the block publishes it."""
    with files.writing_to(root):
        staged = files.staging_path(root)
        try:
            with open(staged, "wb", buffering=2**16) as file:
                yield HashingFile(root, staged, file)
        finally:
            files.remove(staged)


class MediaWriter:
    """Writes a media table. Small items share a record batch, and a large one is written from where it lies."""

    def __init__(self, file: HashingFile, store: Store) -> None:
        self.rows = 0
        self._file, self._store = file, store
        self._buffer = np.empty(_BATCH_BYTES, np.uint8)
        self._cells: list[dict[str, Any]] = []
        self._piece_edges, self._item_edges = [0], [0]
        self._schema = pa.schema(schema.ITEM_FIELDS | {store.name: self._column(self._buffer).type})
        self._writer = pa.ipc.new_file(pa.PythonFile(file, "w"), self._schema, options=_IPC)

    def add(self, record: ItemRecord, payload: Payload) -> int:
        """Add an item, and return its row."""
        size = len(payload.data)
        if self._piece_edges[-1] + size > _BATCH_BYTES:
            self._flush(self._buffer)
        used = self._piece_edges[-1]
        self._cells.append(schema.item_cells(record))
        self._piece_edges += [used + end for end in payload.piece_ends]
        self._item_edges.append(len(self._piece_edges) - 1)
        if size > _BATCH_BYTES:
            self._file.after_slice = payload.release
            self._flush(payload.data)
            self._file.after_slice = None
        else:
            self._buffer[used : used + size] = payload.data
        self.rows += 1
        return self.rows - 1

    def publish(self, path: str) -> ShardFile:
        self._flush(self._buffer)
        self._writer.close()
        return self._file.publish(path)

    def _column(self, data: NDArray[np.uint8]) -> Any:
        edges = (np.array(edges, np.int64) for edges in (self._piece_edges, self._item_edges))
        return self._store.to_column(data[: self._piece_edges[-1]], *edges)

    def _flush(self, data: NDArray[np.uint8]) -> None:
        if self._cells:
            facts = [column_of([cells[name] for cells in self._cells], t) for name, t in schema.ITEM_FIELDS.items()]
            self._writer.write_batch(pa.RecordBatch.from_arrays([*facts, self._column(data)], schema=self._schema))
            self._file.write_behind()
            self._cells, self._piece_edges, self._item_edges = [], [0], [0]


def sample_table(samples: Sequence[Mapping[str, Any]], kept_fields: Sequence[str]) -> Any:
    """Join samples into one record batch. Each has a buffer for every list column, and its kept fields as `meta`."""
    columns = {
        name: column_of([s[name] for s in samples], schema.SAMPLES.field(name).type) for name in ("id", "position")
    }
    for name, dtype in schema.LIST_COLUMNS.items():
        edges = np.cumsum([0, *(len(sample[name]) for sample in samples)], dtype=np.int64)
        values = np.frombuffer(b"".join(sample[name] for sample in samples), dtype)
        columns[name] = pa.LargeListArray.from_arrays(as_arrow(edges), as_arrow(values))
    kept = {schema.kept_column(name): _kept_column([s["meta"].get(name) for s in samples]) for name in kept_fields}
    return pa.record_batch({name: columns[name] for name in schema.SAMPLES.names} | kept)


def _kept_column(values: Sequence[Any]) -> Any:
    """Let Arrow choose a field's type. Values that no one type holds, such as 3 and "n/a", become text."""
    try:
        return pa.array(values)
    except (pa.ArrowException, OverflowError, TypeError, UnicodeError):
        texts = (v if isinstance(v, str | None) else json.dumps(v, default=str) for v in values)
        return pa.array([text and printable(text) for text in texts], pa.string())


def write_shard(
    root: str, number: int, revision: int, samples: Any, budget: Any, media: ShardFile, items: int
) -> Shard:
    """Write a sample table and its budget, and return the shard that they make with a media file of `items` rows."""
    name = shard_name(number, revision)
    with new_file(root) as samples_file, new_file(root) as budget_file:
        with pa.ipc.new_file(pa.PythonFile(samples_file, "w"), samples.schema, options=_IPC) as writer:
            writer.write_batch(samples)
        pq.write_table(budget, pa.PythonFile(budget_file, "w"))
        written = {
            "samples": samples_file.publish(f"samples/{name}.arrow"),
            "media": media,
            "budget": budget_file.publish(f"budget/{name}.parquet"),
        }
    positions = (samples["position"][0].as_py(), samples["position"][-1].as_py()) if len(samples) else None
    return Shard(number, revision, len(budget), len(samples), items, written, positions)
