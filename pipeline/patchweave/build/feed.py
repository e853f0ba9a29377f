"""Where a run's records come from: files, or a stream."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np

from patchweave.build.listing import Batch, Findings, batch_of, file_batches, stream_batches
from patchweave.config.settings import Settings
from patchweave.executors.workers import Workers
from patchweave.sources.discover import expand_sources, read_sources
from patchweave.sources.streams import read_stdin, read_stream
from patchweave.state.inputs import Indices, source_hash


@dataclass(slots=True)
class Feed:
    """Either `locations` of files, or `records`. With neither, records come from standard input."""

    locations: Sequence[str] | None = None
    records: Iterable[Any] | None = None
    _expanded: Sequence[str] = ()

    @property
    def is_stream(self) -> bool:
        return self.locations is None

    def sources(self) -> Sequence[str]:
        """Expand the locations as they are now. Raises SourceError for one that is absent."""
        self._expanded = () if self.locations is None else expand_sources(self.locations)
        return self._expanded

    def source_hashes(self) -> Indices:
        return np.array(list(map(source_hash, self._expanded)), np.int64)

    def times_longer(self, inputs: int) -> float:
        """Say how many times longer than its first `inputs` the whole feed is."""
        return len(self.records) / inputs if isinstance(self.records, Sized) else math.inf

    def batches(
        self,
        settings: Settings,
        workers: Workers,
        findings: Findings,
        settle_seconds: float,
        on_size: Callable[[float], object],
    ) -> Iterator[Batch | None]:
        """List the inputs. Files among them that changed in the last `settle_seconds` are marked as unsettled."""
        to_batch = functools.partial(batch_of, settings.sources, settle_seconds)
        if self.is_stream:
            samples = read_stdin(settings) if self.records is None else read_stream(self.records, settings)
            return stream_batches(samples, to_batch)
        return file_batches(read_sources(self.sources(), settings, findings.others), workers, to_batch, on_size)
