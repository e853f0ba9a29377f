"""Keeps the inputs that wait for the end of the listing on the disk, and gives them back a segment at a time."""

from collections.abc import Iterator

import numpy as np

from patchweave.build.listed import Columns, Inputs
from patchweave.build.spool import Buckets, Spool
from patchweave.plan.groups import first_uses, join_groups, roots_of
from patchweave.state.inputs import ABSENT, Hashes, Indices

SEGMENT_INPUTS = 2**17
_KEY_BUCKETS = 64


class Backlog:
    """Inputs that name one file come back in one segment, wherever they were listed.

    So do inputs of one id, with `links_ids`, so that the first in the sources is the first to ask for it.
    """

    def __init__(self, spool: Spool, links_ids: bool) -> None:
        self._spool, self._links_ids = spool, links_ids
        self._latest, self._count = Inputs(spool), 0
        self._blocks: Buckets[Columns] = Buckets()
        self._keys: Buckets[tuple[Hashes, Indices]] = Buckets()  # what inputs can share, and the input that has each

    def __len__(self) -> int:
        return self._count + len(self._latest)

    def add(self, more: Columns) -> None:
        if len(self._latest) >= SEGMENT_INPUTS:
            self._put_away()
        self._latest.add(more)

    def segments(self) -> Iterator[list[Columns]]:
        """Yield the parts of each segment. There is at least one segment, and within each the order is as listed."""
        if not self._count:
            yield [self._latest.columns]
            return
        self._put_away()
        yield from self._dealt(self._segment_numbers())

    def _put_away(self) -> None:
        block, everything = self._latest, np.arange(len(self._latest), dtype=np.int32)
        is_found = block.items["content"] != ABSENT
        keys, owners = block.items["stamp"][is_found], block.items_of(everything)[1][is_found]
        if self._links_ids:
            keys, owners = np.concatenate([keys, block.rows["id"]]), np.concatenate([owners, everything])
        self._keys.deal((keys % _KEY_BUCKETS).astype(np.int8), lambda some: (keys[some], self._count + owners[some]))
        self._blocks.put(self._count, block.columns)
        self._latest, self._count = Inputs(self._spool), self._count + len(block)

    def _segment_numbers(self) -> Indices:
        """Return each input's segment. Groups of inputs that share something follow in the order of their first."""
        groups = np.arange(self._count, dtype=np.int32)
        for pieces in self._keys:
            keys, owners = map(np.concatenate, zip(*pieces, strict=True))
            join_groups(groups, owners, owners[first_uses(keys)])
        for some in self._runs():
            groups[some] = roots_of(groups, some)
        sizes = self._sizes(groups)
        for some in self._runs():  # one logo on every page must not make a whole corpus one segment
            groups[some] = np.where(sizes[groups[some]] > SEGMENT_INPUTS, some, groups[some])
        del sizes
        stops = self._sizes(groups)
        np.cumsum(stops, out=stops)
        for some in self._runs():
            groups[some] = (stops[groups[some]] - 1) // SEGMENT_INPUTS
        return groups

    def _runs(self) -> Iterator[Indices]:
        """Yield the indices of all inputs a few at a time, so that no step needs another array of them all."""
        starts = range(0, self._count, SEGMENT_INPUTS)
        return (np.arange(start, min(start + SEGMENT_INPUTS, self._count)) for start in starts)

    def _sizes(self, groups: Indices) -> Indices:
        sizes = np.zeros_like(groups)
        for some in self._runs():
            np.add.at(sizes, groups[some], np.int32(1))
        return sizes

    def _dealt(self, numbers: Indices) -> Buckets[Columns]:
        segments: Buckets[Columns] = Buckets()
        for (columns,) in self._blocks:
            block = Inputs(self._spool, columns)
            segments.deal(numbers[: len(block)], block.columns_of)
            numbers = numbers[len(block) :]
        return segments
