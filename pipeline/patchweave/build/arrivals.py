"""Gathers the records of a stream into batches as they arrive."""

import itertools
import math
import queue
import threading
import time
from collections.abc import Iterable, Iterator

from patchweave.build.listing import Batch, Describe, up_to_a_batch
from patchweave.samples import Sample

_PAUSE_SECONDS = 1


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
            batch = list(up_to_a_batch(until_a_pause()))
            yield to_batch(batch) if batch else None
    finally:
        is_open = False
        while not arrivals.empty():  # lets the reader see that
            arrivals.get()
