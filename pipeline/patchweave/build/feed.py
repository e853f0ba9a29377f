"""Where a run's records come from: files, or a stream."""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np

from patchweave.build.arrivals import stream_batches
from patchweave.build.findings import Findings
from patchweave.build.listing import Batch, batch_of, file_batches
from patchweave.config.settings import Settings
from patchweave.executors.workers import Workers
from patchweave.sources.discover import read_sources
from patchweave.sources.patterns import expand_sources, stat_source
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

    def inputs_after(self, inputs: int) -> float:
        """Say how many inputs follow the first few. If that is not known, they may be any number."""
        return max(0, len(self.records) - inputs) if isinstance(self.records, Sized) else math.inf

    def batches(
        self, settings: Settings, workers: Workers, findings: Findings, settle_seconds: float
    ) -> Iterator[Batch | None]:
        """List the inputs. Files among them that changed in the last `settle_seconds` are marked as unsettled."""
        if self.is_stream:
            samples = read_stdin(settings) if self.records is None else read_stream(self.records, settings)
            return stream_batches(samples, functools.partial(batch_of, settings.sources, settle_seconds, False))
        sources = self.sources()
        # A table in a folder can name only the files below it, and those are not listed again.
        has_only_folders = not settings.sources.media and all((e := stat_source(s)) and e.is_folder for s in sources)
        to_batch = functools.partial(batch_of, settings.sources, settle_seconds, has_only_folders)
        return file_batches(read_sources(sources, settings, findings.others), workers, to_batch)
