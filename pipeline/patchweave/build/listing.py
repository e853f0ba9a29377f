"""Lists a run's inputs in batches of columns, so that the driver holds no object for each."""

import functools
import itertools
import pickle
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from patchweave.build.findings import Findings
from patchweave.config.settings import SourceSettings
from patchweave.executors.tasks import Task
from patchweave.executors.workers import Workers
from patchweave.samples import Sample, Text, blobs_of
from patchweave.sources.listing import Listing, read_listing
from patchweave.state.describe import describe
from patchweave.state.inputs import Indices, Rows

_BATCH_SAMPLES, _BATCH_BYTES = 4096, 2**26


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
            while samples := list(up_to_a_batch(entries)):
                yield to_batch(samples)


def up_to_a_batch(samples: Iterable[Sample]) -> Iterator[Sample]:
    size = 0
    for sample in itertools.islice(samples, _BATCH_SAMPLES):
        yield sample
        size += sum(
            len(p.text) if isinstance(p, Text) else sum(len(b.data or b"") for b in p.blobs) for p in sample.parts
        )
        if size > _BATCH_BYTES:
            return
