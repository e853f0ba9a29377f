"""Lists a build's inputs as columns. Samples wait in a temporary file, so the driver holds no object for each."""

import functools
import itertools
import math
import os
import pickle
import queue
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from patchweave.config.settings import SourceSettings
from patchweave.errors import PatchweaveError, StorageError, UsageError
from patchweave.executors.tasks import Task
from patchweave.executors.workers import Workers
from patchweave.samples import Sample, Text, blobs_of, printable
from patchweave.sources.listing import Listing, read_listing
from patchweave.state.inputs import INPUT, ITEM, Indices, Mask, Rows, describe

_BATCH_SAMPLES, _BATCH_BYTES = 4096, 2**26
_SEGMENT_SECONDS = 72  # of work in tars, which can be built while listing goes on
_SECONDS_A_PACKED_BYTE = 1e-7
_PAUSE_SECONDS = 1
_SPAN = np.dtype([("start", "<i8"), ("size", "<i4")])


@dataclass(slots=True)
class Findings:
    """What the summary and the job need to know of all inputs."""

    inputs: int = 0
    has_text: bool = False
    kept_fields: set[str] = field(default_factory=set)
    unused: Counter[str] = field(default_factory=Counter)
    others: Counter[str] = field(default_factory=Counter)

    @property
    def unused_fields(self) -> dict[str, int]:
        return {printable(name): count for name, count in self.unused.most_common()}

    @property
    def other_files(self) -> dict[str, int]:
        """The files that are not media, by extension."""
        return {printable(suffix): count for suffix, count in (+self.others).most_common()}

    def add(self, more: "Findings") -> None:
        self.inputs, self.has_text = self.inputs + more.inputs, self.has_text or more.has_text
        self.kept_fields |= more.kept_fields
        self.unused.update(more.unused)

    def refuse_absent_fields(self, keep: Sequence[str]) -> None:
        if absent := [name for name in keep if name not in self.kept_fields]:
            unused = f"; the unused fields are {', '.join(list(self.unused_fields)[:20])}" if self.unused else ""
            raise UsageError(f"--keep names {', '.join(map(repr, absent))}, which no record has{unused}")

    def refuse_empty(self) -> None:
        if not self.inputs:
            found = ", ".join(f"{count} {suffix}" for suffix, count in self.other_files.items())
            raise PatchweaveError(f"the sources hold no samples{f', only other files ({found})' if found else ''}")


@dataclass(frozen=True, slots=True)
class Batch:
    rows: Rows
    items: Rows
    pickles: bytes
    sizes: Indices
    is_packed: bool  # all its media lies inside tars or tables, where no other record can name it
    findings: Findings


Describe = Callable[[Sequence[Sample]], Batch]


def batch_of(limits: SourceSettings, settle_seconds: float, samples: Sequence[Sample]) -> Batch:
    pickles = [pickle.dumps(sample) for sample in samples]
    findings = Findings(
        len(samples),
        any(sample.turns or any(isinstance(part, Text) for part in sample.parts) for sample in samples),
        {name for sample in samples for name in sample.meta},
        Counter(name for sample in samples for name in sample.unused_fields),
    )
    is_packed = all(blob.offset is not None or blob.inner for sample in samples for blob in blobs_of(sample))
    sizes = np.fromiter(map(len, pickles), np.int64, len(pickles))
    return Batch(*describe(samples, limits, settle_seconds), b"".join(pickles), sizes, is_packed, findings)


def list_in_worker(to_batch: Describe, job: Any, listing: Listing) -> Batch:
    return to_batch(read_listing(job, listing))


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


def file_batches(
    found: Iterator[Sample | Listing], workers: Workers, to_batch: Describe, on_size: Callable[[float], object]
) -> Iterator[Batch]:
    """Describe what the readers find, in order. Workers read the listings.

    Before they do, `on_size` is told roughly how many seconds of work lie packed in the first of them.
    """
    for is_listing, run in itertools.groupby(found, key=lambda entry: isinstance(entry, Listing)):
        entries: Iterator[Any] = run
        if is_listing:
            ahead = list(itertools.islice(entries, 256))
            on_size(sum(listing.size_bytes for listing in ahead) * _SECONDS_A_PACKED_BYTE)
            read = functools.partial(list_in_worker, to_batch)
            yield from workers.map(Task(read, listing) for listing in itertools.chain(ahead, entries))
        else:
            while samples := list(_up_to_a_batch(entries)):
                yield to_batch(samples)


def _up_to_a_batch(samples: Iterable[Sample]) -> Iterator[Sample]:
    size = 0
    for sample in itertools.islice(samples, _BATCH_SAMPLES):
        yield sample
        size += sum(
            len(p.text) if isinstance(p, Text) else sum(len(b.data or b"") for b in p.blobs) for p in sample.parts
        )
        if size > _BATCH_BYTES:
            return


def stream_batches(samples: Iterable[Sample], to_batch: Describe) -> Iterator[Batch | None]:
    """Describe a stream, reading only a little ahead. A pause ends a batch, and None stands for nothing yet."""
    arrivals: queue.Queue[Sample | BaseException | None] = queue.Queue(maxsize=16)
    is_open = True

    def read() -> None:
        try:
            for sample in itertools.takewhile(lambda _: is_open, samples):
                arrivals.put(sample)
            arrivals.put(None)
        except BaseException as error:  # the caller's own, which the caller must see
            arrivals.put(error)

    def until_a_pause() -> Iterator[Sample]:
        nonlocal is_open
        deadline = math.inf
        while is_open and (time.monotonic() < deadline or not arrivals.empty()):
            try:
                arrival = arrivals.get(timeout=0.02)
            except queue.Empty:
                deadline = 0 if deadline == math.inf else deadline
                continue
            if isinstance(arrival, BaseException):
                raise arrival
            is_open, deadline = arrival is not None, min(deadline, time.monotonic() + _PAUSE_SECONDS)
            yield from [arrival] if arrival else ()

    threading.Thread(target=read, daemon=True).start()
    try:
        while is_open:
            batch = list(_up_to_a_batch(until_a_pause()))
            yield to_batch(batch) if batch else None
    finally:
        is_open = False
        while not arrivals.empty():  # lets the reader see that
            arrivals.get()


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
