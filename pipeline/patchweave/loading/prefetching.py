"""Makes batches ahead of the training loop, on threads."""

import itertools
import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from patchweave.loading.batches import Batch


def prefetched(make: Callable[[int], Batch], steps: range, ahead: int) -> Iterator[Batch]:
    """Yield `make` of each step in order. A process forked on the way has none of the threads, and starts its own."""
    if not ahead:
        yield from map(make, steps)
        return
    while steps:
        process, threads = os.getpid(), ThreadPoolExecutor(min(ahead, os.cpu_count() or 1))
        futures = map(threads.submit, itertools.repeat(make), steps)
        try:
            coming = deque(itertools.islice(futures, ahead))
            while coming and os.getpid() == process:
                batch, steps = coming.popleft().result(), steps[1:]
                coming.extend(itertools.islice(futures, 1))
                yield batch
        finally:
            if os.getpid() == process:  # in a child, the pool's locks may be held for ever
                threads.shutdown(wait=False, cancel_futures=True)
