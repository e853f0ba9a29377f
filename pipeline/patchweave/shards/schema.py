"""The columns of the three tables in a shard."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from msgspec.structs import astuple

from patchweave.plan.budget import BudgetRow
from patchweave.plan.geometry import Placement, View
from patchweave.stores.arrays import column_of
from patchweave.stores.items import ItemRecord

_PADS: tuple[Any, ...] = ("mean", "black", "square")
ITEM_FIELDS = {
    "kind": pa.string(),
    "source": pa.string(),
    "width": pa.int32(),
    "height": pa.int32(),
    "grid": pa.list_(pa.int32(), 3),
    "placement": pa.list_(pa.int32(), 4),
    "frame_seconds": pa.list_(pa.float64()),
    "step_seconds": pa.float64(),
    "views": pa.list_(pa.list_(pa.int32())),  # rows, columns, placement, pad, and the sides of each step in `via`
}

POSITION_COLUMNS: dict[str, Any] = {
    "input_ids": np.int32,
    "attachment": np.int16,
    "loss_mask": np.uint8,  # not bool, which Arrow packs into bits that NumPy cannot view
    "token_types": np.uint8,
    "roles": np.uint8,
}
ITEM_COLUMNS: dict[str, Any] = {
    "item_rows": np.int32,
    "item_starts": np.int32,
    "item_stops": np.int32,
    "item_hashes": np.uint64,
}
LIST_COLUMNS = POSITION_COLUMNS | ITEM_COLUMNS
SAMPLES = pa.schema(
    {"id": pa.string()}
    | {name: pa.large_list(pa.from_numpy_dtype(dtype)) for name, dtype in LIST_COLUMNS.items()}
    | {"position": pa.int64()}
)
_KEPT_PREFIX = "meta."

_BUDGET_TYPES = {int: pa.int64(), float: pa.float64(), bool: pa.bool_()}
_BUDGET_DEFAULTS = {field.name: field.default for field in msgspec.structs.fields(BudgetRow) if not field.required}
BUDGET = pa.schema({name: _BUDGET_TYPES.get(kind, pa.string()) for name, kind in BudgetRow.__annotations__.items()})


def item_cells(record: ItemRecord) -> dict[str, Any]:
    """Return an item's value for each of `ITEM_FIELDS`."""
    views = [
        (view.rows, view.columns, *astuple(view.placement), _PADS.index(view.pad), *itertools.chain(*view.via))
        for view in record.views
    ]
    return msgspec.structs.asdict(record) | {"grid": record.grid, "placement": views[0][2:6], "views": views}


@functools.lru_cache(maxsize=4096)
def view_of(numbers: tuple[int, ...]) -> View:
    """Undo what `item_cells` does to a view. Format 1 gives only the first six numbers."""
    rows, columns, *placement = numbers[:6]
    via = tuple(zip(numbers[7::2], numbers[8::2], strict=True))
    return View(rows, columns, Placement(*placement), via, _PADS[sum(numbers[6:7])])


def budget_table(rows: Sequence[BudgetRow]) -> Any:
    columns = [column_of([getattr(row, field.name) for row in rows], field.type) for field in BUDGET]
    return pa.Table.from_arrays(columns, schema=BUDGET)


def kept_column(field: str) -> str:
    """Return the sample table's column for a field of `--keep`: its own name, unless the table uses that."""
    return _KEPT_PREFIX + field if field in SAMPLES.names or field.startswith(_KEPT_PREFIX) else field


def kept_field(column: str) -> str:
    return column.removeprefix(_KEPT_PREFIX)


def read_budget_table(source: Any, columns: Sequence[str] = tuple(BUDGET.names)) -> Any:
    """Read a shard's budget from a path or stream."""
    with pq.ParquetFile(source) as file:
        present = file.schema_arrow.names
        table = file.read([name for name in columns if name in present], use_threads=False)
    return pa.table({name: budget_column(table, name) for name in columns})


def budget_column(rows: Any, name: str) -> Any:
    """Return a column of some budget rows, or its default where their file is older than that column."""
    kind = BUDGET.field(name).type
    if name in _BUDGET_DEFAULTS and (name not in rows.schema.names or rows[name].null_count == len(rows) > 0):
        return pa.repeat(pa.scalar(_BUDGET_DEFAULTS[name], kind), len(rows))
    return rows[name] if rows[name].type == kind else rows[name].cast(kind)
