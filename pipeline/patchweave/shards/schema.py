"""The columns of the three tables in a shard."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from msgspec import Struct
from numpy.typing import NDArray

from patchweave.options import Store
from patchweave.plan.budget import BudgetRow
from patchweave.samples import Kind


class ItemRecord(Struct, frozen=True):
    """A media row without its array."""

    kind: Kind
    source: str
    width: int
    height: int
    grid: tuple[int, int, int]
    placement: tuple[int, int, int, int]
    frame_seconds: tuple[float, ...]
    step_seconds: float


@dataclass(frozen=True, slots=True)
class Payload:
    """An item's stored bytes."""

    data: NDArray[np.uint8]
    file_ends: Sequence[int] = ()  # for `encoded`, where each file stops
    release: Callable[[], None] | None = None  # drops the pages of a mapped file that have been read


ITEM_FIELDS = {
    "kind": pa.string(),
    "source": pa.string(),
    "width": pa.int32(),
    "height": pa.int32(),
    "grid": pa.list_(pa.int32(), 3),
    "placement": pa.list_(pa.int32(), 4),
    "frame_seconds": pa.list_(pa.float64()),
    "step_seconds": pa.float64(),
}

POSITION_COLUMNS: dict[str, Any] = {
    "input_ids": np.int32,
    "attachment": np.int16,
    "loss_mask": np.uint8,  # not bool, which Arrow packs into bits that NumPy cannot view
    "token_types": np.uint8,
    "roles": np.uint8,
}
ITEM_COLUMNS: dict[str, Any] = {"item_rows": np.int32, "item_starts": np.int32, "item_stops": np.int32}
SAMPLES = pa.schema(
    {"id": pa.string()}
    | {name: pa.large_list(pa.from_numpy_dtype(dtype)) for name, dtype in (POSITION_COLUMNS | ITEM_COLUMNS).items()}
)

_BUDGET_TYPES = {int: pa.int64(), float: pa.float64(), bool: pa.bool_()}
BUDGET = pa.schema({name: _BUDGET_TYPES.get(kind, pa.string()) for name, kind in BudgetRow.__annotations__.items()})


def value_type(store: Store) -> Any:
    return np.float16 if store in ("tokens", "features") else np.uint8


def media_schema(store: Store, width: int) -> Any:
    entry = pa.large_binary() if store == "encoded" else pa.list_(pa.from_numpy_dtype(value_type(store)), width)
    return pa.schema(ITEM_FIELDS | {store: pa.large_list(entry)})


def budget_table(rows: Sequence[BudgetRow]) -> Any:
    return pa.table({name: [getattr(row, name) for row in rows] for name in BUDGET.names}, BUDGET)
