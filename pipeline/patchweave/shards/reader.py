"""Zero-copy views of a shard's files."""

from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from patchweave.options import Store
from patchweave.shards import schema
from patchweave.shards.schema import Payload


def _map(path: str) -> tuple[Any, list[Any]]:
    """The whole file as a buffer, and its batches. They outlive the descriptor, so thousands can be open at once."""
    with pa.memory_map(path) as file:
        whole = file.read_buffer()
    reader = pa.ipc.open_file(whole)
    return whole, [reader.get_batch(index) for index in range(reader.num_record_batches)]


def view(array: Any, dtype: Any) -> NDArray[Any]:
    """`to_numpy` would import pandas, where that is installed, and cannot view float16 rows."""
    return np.frombuffer(array.buffers()[1] or b"", dtype)[array.offset : array.offset + len(array)]


def offsets_of(lists: Any) -> NDArray[np.int64]:
    return view(lists.offsets, np.int64)


class SampleTable:
    def __init__(self, path: str) -> None:
        _, (batch,) = _map(path)
        self.ids = batch["id"]
        self.position_offsets, self.item_offsets = offsets_of(batch["input_ids"]), offsets_of(batch["item_rows"])
        columns = schema.POSITION_COLUMNS | schema.ITEM_COLUMNS
        self.values = {name: view(batch[name].values, dtype) for name, dtype in columns.items()}

    def __len__(self) -> int:
        return len(self.ids)

    def columns(self, row: int) -> dict[str, NDArray[Any]]:
        positions = slice(*self.position_offsets[row : row + 2].tolist())
        items = slice(*self.item_offsets[row : row + 2].tolist())
        return {
            name: values[items if name in schema.ITEM_COLUMNS else positions] for name, values in self.values.items()
        }


class MediaTable:
    """Keeps a few numbers for each item and lets go of the batches, so that random access stays cheap."""

    def __init__(self, path: str, store: Store) -> None:
        whole, batches = _map(path)
        self._bytes = np.frombuffer(whole, np.uint8)
        self._is_encoded = store == "encoded"
        facts = [batch.select(list(schema.ITEM_FIELDS)) for batch in batches]
        self._facts = (
            pa.concat_batches(facts) if facts else pa.RecordBatch.from_pylist([], pa.schema(schema.ITEM_FIELDS))
        )
        self.grids = view(self._facts["grid"].values, np.int32).reshape(-1, 3)
        self.is_video = np.array([kind == "video" for kind in self._facts["kind"].to_pylist()], bool)
        self.step_seconds = view(self._facts["step_seconds"], np.float64)
        # Each item's first byte and the end of each of its files, as positions in the mapping.
        edges, firsts, lasts = [], [], []
        count = 0
        for lists in (batch[store] for batch in batches):
            entries, offsets = lists.values, offsets_of(lists)
            if self._is_encoded:
                places, numbers = np.frombuffer(entries.buffers()[1], np.int64), offsets
            else:
                places, numbers = (
                    offsets * entries.type.list_size * entries.type.value_type.byte_width,
                    np.arange(len(offsets)),
                )
            edges.append(places + (entries.buffers()[2].address - whole.address))
            firsts.append(count + numbers[:-1])
            lasts.append(count + numbers[1:])
            count += len(places)
        empty = np.zeros(0, np.int64)
        self._edges, self._firsts, self._lasts = (np.concatenate([empty, *parts]) for parts in (edges, firsts, lasts))

    def __len__(self) -> int:
        return len(self.grids)

    def record(self, row: int) -> schema.ItemRecord:
        values = {name: self._facts[name][row].as_py() for name in schema.ITEM_FIELDS}
        return msgspec.convert(values, schema.ItemRecord)

    def payload(self, row: int) -> Payload:
        start, *ends = self._edges[self._firsts[row] : self._lasts[row] + 1].tolist()
        return Payload(self._bytes[start : ends[-1]], [end - start for end in ends] if self._is_encoded else ())
