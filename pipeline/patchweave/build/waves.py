"""Holds listed inputs as columns, with their samples in a temporary file, and gathers them into waves."""

import functools
import itertools
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from patchweave.build.listing import Batch, Findings
from patchweave.errors import StorageError
from patchweave.state.inputs import INPUT, ITEM, Indices, Mask, Rows

_SEGMENT_SECONDS = 72  # of work in tars, which can be built while listing goes on
_SPAN = np.dtype([("start", "<i8"), ("size", "<i4")])


class Spool:
    """A temporary file of pickled samples, which goes when nothing refers to it any more."""

    def __init__(self) -> None:
        self._file, self._size = tempfile.TemporaryFile(), 0  # noqa: SIM115

    def __del__(self) -> None:
        self._file.close()

    def append(self, data: bytes) -> int:
        try:
            self._file.write(data)
            self._file.flush()
        except OSError as error:
            raise StorageError(f"cannot keep the list of inputs ({error}); point TMPDIR at a disk with room") from None
        self._size += len(data)
        return self._size - len(data)

    def read(self, spans: Rows) -> list[bytes]:
        """Read some pickles, with one system call for each run of neighbours."""
        pickles: list[bytes] = []
        for run in np.split(spans, 1 + np.flatnonzero(np.diff(spans["start"]) != spans["size"][:-1])):
            edges = [0, *itertools.accumulate(run["size"].tolist())]
            data = os.pread(self._file.fileno(), edges[-1], int(run["start"][0]))
            pickles += [data[start:stop] for start, stop in itertools.pairwise(edges)]
        return pickles


class Inputs:
    """Listed inputs, in segments. Units are cut from one segment at a time."""

    def __init__(self, spool: Spool) -> None:
        self.spool, self.seconds = spool, 0.0
        self.segment_stops: list[int] = []
        self._rows, self._items, self._spans = bytearray(), bytearray(), bytearray()

    def __len__(self) -> int:
        return len(self._rows) // INPUT.itemsize

    @functools.cached_property
    def rows(self) -> Rows:
        return np.frombuffer(self._rows, INPUT)

    @functools.cached_property
    def items(self) -> Rows:
        return np.frombuffer(self._items, ITEM)

    @functools.cached_property
    def item_stops(self) -> Indices:
        return np.cumsum(self.rows["items"], dtype=np.int32)

    def items_of(self, chosen: Indices) -> tuple[Indices, Indices]:
        """Return the indices of those inputs' items, and for each the place of its input in `chosen`."""
        counts = self.rows["items"][chosen].astype(np.int32)
        owners = np.repeat(np.arange(len(chosen), dtype=np.int32), counts)
        shifts = self.item_stops[chosen] - np.cumsum(counts, dtype=np.int32)
        return np.arange(len(owners), dtype=np.int32) + shifts[owners], owners

    def pickles(self, chosen: Indices) -> list[bytes]:
        return self.spool.read(np.frombuffer(self._spans, _SPAN)[chosen])

    def add(self, batch: Batch, first_position: int, is_wanted: Mask | None = None) -> None:
        """Add a batch's inputs, or those of them that are wanted."""
        is_wanted = np.ones(len(batch.rows), bool) if is_wanted is None else is_wanted
        if not is_wanted.any():
            return
        spans, rows = np.empty(len(batch.rows), _SPAN), batch.rows.copy()
        spans["size"] = batch.sizes
        spans["start"] = self.spool.append(batch.pickles) + np.cumsum(batch.sizes) - batch.sizes
        rows["position"] = first_position + np.arange(len(rows))
        rows, items = rows[is_wanted], batch.items[np.repeat(is_wanted, rows["items"])]
        self.seconds += float(rows["seconds"].sum() + items["seconds"].sum())
        self._rows += rows.data
        self._items += items.data
        self._spans += spans[is_wanted].data

    def extend(self, other: "Inputs") -> None:
        """Add inputs of the same spool."""
        self.seconds += other.seconds
        self._rows += other._rows
        self._items += other._items
        self._spans += other._spans


def waves(
    batches: Iterable[Batch | None],
    findings: Findings,
    first_position: int,
    is_wanted: Callable[[Rows], Mask],
    may_start: Callable[[], bool],
    is_stream: bool,
) -> Iterator[tuple[Inputs, bool] | None]:
    """Gather batches into the waves in which they are compared and built, and say of each whether it is the last.

    Records that name files wait for the end of the listing, since any later one may name the same file. Other media is
    closed into segments on the way, which leave as a wave at once if `may_start`. The segments are the same either way.
    """
    spool = Spool()
    closed, packed, held = Inputs(spool), Inputs(spool), Inputs(spool)
    for batch in batches:
        if len(packed) and ((is_stream and may_start()) or packed.seconds >= _SEGMENT_SECONDS):
            closed.extend(packed)
            closed.segment_stops.append(len(closed))
            packed = Inputs(spool)
            if may_start():
                yield closed, False
                if is_stream:  # it may never end, so its samples must not pile up on the disk
                    spool = Spool()
                    packed, held = Inputs(spool), Inputs(spool)
                closed = Inputs(spool)
        if batch is None:
            yield None
        else:
            (packed if batch.is_packed or is_stream else held).add(
                batch, first_position + findings.inputs, is_wanted(batch.rows)
            )
            findings.add(batch.findings)
    held.extend(packed)
    if len(closed):
        closed.extend(held)
        held = closed
    held.segment_stops.append(len(held))
    yield held, True
