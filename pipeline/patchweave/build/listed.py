"""Listed inputs as columns of numbers. Their samples wait in a temporary file."""

import functools
from typing import NamedTuple

import numpy as np

from patchweave.build.listing import Batch
from patchweave.build.spool import SPAN, Spool
from patchweave.state.inputs import INPUT, ITEM, Indices, Mask, Rows


class Columns(NamedTuple):
    rows: Rows
    items: Rows
    spans: Rows  # where each input's sample is in the spool


def spooled(batch: Batch, spool: Spool, first_position: int, is_wanted: Mask | None = None) -> Columns:
    """Put a batch's samples in the spool, and return the columns of its inputs, or of those that are wanted."""
    rows, spans = batch.rows.copy(), np.empty(len(batch.rows), SPAN)
    rows["position"] = first_position + np.arange(len(rows))
    start = spool.append(batch.pickles) if is_wanted is None or is_wanted.any() else 0
    spans["start"], spans["size"] = start + np.cumsum(batch.sizes) - batch.sizes, batch.sizes
    if is_wanted is None or is_wanted.all():
        return Columns(rows, batch.items, spans)
    return Columns(rows[is_wanted], batch.items[np.repeat(is_wanted, rows["items"])], spans[is_wanted])


class Inputs:
    """Listed inputs, in segments. Units are cut from one segment at a time. None can be added once they are read."""

    def __init__(self, spool: Spool, *parts: Columns) -> None:
        self.spool, self.seconds = spool, 0.0
        self.segment_stops: list[int] = []
        self._rows, self._items, self._spans = bytearray(), bytearray(), bytearray()
        for part in parts:
            self.add(part)

    def __len__(self) -> int:
        return len(self._rows) // INPUT.itemsize

    def add(self, more: Columns) -> None:
        self.seconds += float(more.rows["seconds"].sum() + more.items["seconds"].sum())
        self._rows += more.rows.data
        self._items += more.items.data
        self._spans += more.spans.data

    def end_segment(self) -> None:
        self.segment_stops.append(len(self))

    @functools.cached_property
    def columns(self) -> Columns:
        return Columns(*map(np.frombuffer, (self._rows, self._items, self._spans), (INPUT, ITEM, SPAN)))

    @property
    def rows(self) -> Rows:
        return self.columns.rows

    @property
    def items(self) -> Rows:
        return self.columns.items

    @functools.cached_property
    def item_stops(self) -> Indices:
        return np.cumsum(self.rows["items"], dtype=np.int32)

    def items_of(self, chosen: Indices) -> tuple[Indices, Indices]:
        """Return the indices of those inputs' items, and for each the place of its input in `chosen`."""
        counts = self.rows["items"][chosen].astype(np.int32)
        owners = np.repeat(np.arange(len(chosen), dtype=np.int32), counts)
        shifts = self.item_stops[chosen] - np.cumsum(counts, dtype=np.int32)
        return np.arange(len(owners), dtype=np.int32) + shifts[owners], owners

    def columns_of(self, chosen: Indices) -> Columns:
        rows, items, spans = self.columns
        return Columns(rows.take(chosen), items.take(self.items_of(chosen)[0]), spans.take(chosen))

    def pickles(self, chosen: Indices) -> list[bytes]:
        return self.spool.read(self.columns.spans.take(chosen))
