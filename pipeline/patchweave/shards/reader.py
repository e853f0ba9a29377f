"""Zero-copy views of a shard's files."""

import functools
import itertools
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from patchweave.samples import Kind
from patchweave.shards import schema
from patchweave.stores.arrays import as_numpy
from patchweave.stores.base import Store
from patchweave.stores.items import ItemRecord, Payload


def _map(path: str) -> tuple[Any, list[Any]]:
    """Map a file, and return it with its batches. They outlive the descriptor, so thousands can be open at once."""
    with pa.memory_map(path) as file:
        whole = file.read_buffer()
    reader = pa.ipc.open_file(whole)
    batches = [reader.get_batch(index) for index in range(reader.num_record_batches)]
    return whole, batches


class SampleTable:
    def __init__(self, path: str) -> None:
        _, (batch,) = _map(path)
        self.batch, self.ids, present = batch, batch["id"], batch.schema.names
        self.positions = as_numpy(batch["position"], np.int64) if "position" in present else None
        self.position_offsets = as_numpy(batch["input_ids"].offsets, np.int64)
        self.item_offsets = as_numpy(batch["item_rows"].offsets, np.int64)
        self.values = {
            name: as_numpy(batch[name].values, dtype) if name in present else np.zeros(self.item_offsets[-1], dtype)
            for name, dtype in schema.LIST_COLUMNS.items()
        }

    @functools.cached_property
    def kept(self) -> Any:
        """The fields of `--keep`, as a record batch."""
        names = [name for name in self.batch.schema.names if name not in schema.SAMPLES.names]
        return self.batch.select(names).rename_columns(list(map(schema.kept_field, names)))

    def __len__(self) -> int:
        return len(self.ids)

    def columns(self, row: int) -> dict[str, NDArray[Any]]:
        """Return one sample's arrays."""
        positions = slice(*self.position_offsets[row : row + 2].tolist())
        items = slice(*self.item_offsets[row : row + 2].tolist())
        spans = dict.fromkeys(schema.POSITION_COLUMNS, positions) | dict.fromkeys(schema.ITEM_COLUMNS, items)
        return {name: self.values[name][span] for name, span in spans.items() if name != "item_hashes"}


class MediaTable:
    """Keeps a few numbers for each item and lets go of the batches, so that random access stays cheap."""

    def __init__(self, path: str, store: Store) -> None:
        whole, batches = _map(path)
        self._bytes = np.frombuffer(whole, np.uint8)
        facts = [batch.drop_columns([store.name]) for batch in batches]
        self._read_facts(pa.concat_batches(facts or [pa.RecordBatch.from_pylist([], pa.schema(schema.ITEM_FIELDS))]))
        # The edges of all pieces as positions in the mapping, and each item's first and last edge among them.
        edges, firsts, lasts = ([np.zeros(0, np.int64)] for _ in range(3))
        count = 0
        for column in (batch[store.name] for batch in batches):
            piece_edges, item_edges = store.edges_of(column)
            edges.append(piece_edges + (column.buffers()[-1].address - whole.address))
            firsts.append(count + item_edges[:-1])
            lasts.append(count + item_edges[1:])
            count += len(piece_edges)
        self._edges, self._firsts, self._lasts = map(np.concatenate, (edges, firsts, lasts))

    def __len__(self) -> int:
        return len(self.grids)

    def record(self, row: int) -> ItemRecord:
        first, stop = self._item_views[row : row + 2].tolist()
        edges = itertools.pairwise(self._view_edges[first : stop + 1].tolist())
        views = tuple([schema.view_of(tuple(self._view_numbers[start:end].tolist())) for start, end in edges])
        first, stop = self._item_frames[row : row + 2].tolist()
        times = tuple(self._frame_seconds[first:stop].tolist()), float(self._step_seconds[row])
        width, height, steps = self._sizes[row].tolist()
        kind: Kind = "video" if self.is_video[row] else "image"
        return ItemRecord(kind, self.sources[row].as_py(), width, height, steps, views, *times)

    def payload(self, row: int) -> Payload:
        start, *ends = self._edges[self._firsts[row] : self._lasts[row] + 1].tolist()
        return Payload(self._bytes[start : ends[-1]], [end - start for end in ends])

    def _read_facts(self, facts: Any) -> None:
        """View the columns as NumPy arrays, from which a record comes several times faster than from Arrow's rows."""
        self.grids = as_numpy(facts["grid"].values, np.int32).reshape(-1, 3)
        self.is_video = np.array([kind == "video" for kind in facts["kind"].to_pylist()], bool)
        self.sources, self._step_seconds = facts["source"], as_numpy(facts["step_seconds"], np.float64)
        self._sizes = np.column_stack([*(as_numpy(facts[n], np.int32) for n in ("width", "height")), self.grids[:, 0]])
        self._item_frames = as_numpy(facts["frame_seconds"].offsets, np.int32)
        self._frame_seconds = as_numpy(facts["frame_seconds"].values, np.float64)
        if "views" in facts.schema.names:
            lists = (facts["views"].offsets, facts["views"].values.offsets, facts["views"].values.values)
            self._item_views, self._view_edges, self._view_numbers = (as_numpy(one, np.int32) for one in lists)
        else:  # each item has one view
            placements = as_numpy(facts["placement"].values, np.int32).reshape(-1, 4)
            self._item_views, self._view_edges = np.arange(len(facts) + 1), 6 * np.arange(len(facts) + 1)
            self._view_numbers = np.hstack([self.grids[:, 1:], placements]).reshape(-1)
