"""Lists a run's inputs in batches of columns, so that the driver holds no object for each."""

import functools
import itertools
import math
import pickle
import queue
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from patchweave.config.settings import SourceSettings
from patchweave.errors import PatchweaveError, UsageError
from patchweave.executors.tasks import Task
from patchweave.executors.workers import Workers
from patchweave.samples import Sample, Text, blobs_of, printable
from patchweave.sources.listing import Listing, read_listing
from patchweave.state.inputs import Indices, Rows, describe

_BATCH_SAMPLES, _BATCH_BYTES = 4096, 2**26
_PAUSE_SECONDS = 1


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
    is_unshared: bool  # no record of another batch can name its media
    findings: Findings


Describe = Callable[[Sequence[Sample]], Batch]


def batch_of(limits: SourceSettings, settle_seconds: float, has_only_folders: bool, samples: Sequence[Sample]) -> Batch:
    """Describe samples as columns. `has_only_folders` says that no table among the sources names a folder's files."""
    pickles = [pickle.dumps(sample) for sample in samples]
    findings = Findings(
        len(samples),
        any(sample.turns or any(isinstance(part, Text) for part in sample.parts) for sample in samples),
        {name for sample in samples for name in sample.meta},
        Counter(name for sample in samples for name in sample.unused_fields),
    )
    is_unshared = all(
        blob.offset is not None or blob.inner or (has_only_folders and sample.container_kind == "folder")
        for sample in samples
        for blob in blobs_of(sample)
    )
    sizes = np.fromiter(map(len, pickles), np.int64, len(pickles))
    return Batch(*describe(samples, limits, settle_seconds), b"".join(pickles), sizes, is_unshared, findings)


def list_in_worker(to_batch: Describe, job: Any, listing: Listing) -> Batch:
    return to_batch(read_listing(job, listing))


def file_batches(found: Iterator[Sample | Listing], workers: Workers, to_batch: Describe) -> Iterator[Batch]:
    """Describe what the readers find, in order. Workers read the listings."""
    for is_listing, run in itertools.groupby(found, key=lambda entry: isinstance(entry, Listing)):
        entries: Iterator[Any] = run
        if is_listing:
            workers.start_if_chosen()
            read = functools.partial(list_in_worker, to_batch)
            yield from workers.map(Task(read, listing) for listing in entries)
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
