"""Keeps ids unique: the second input called `a` becomes `a#2`."""

import numpy as np

from patchweave.state.inputs import Hashes, Indices, Mask, repeat_hash


def contains(sorted_hashes: Hashes, hashes: Hashes) -> Mask:
    """Tell which of `hashes` are among `sorted_hashes`."""
    if not len(sorted_hashes):
        return np.zeros(len(hashes), bool)
    return np.asarray(sorted_hashes.take(np.searchsorted(sorted_hashes, hashes), mode="clip") == hashes)


class Ids:
    """The hashes of the ids in use."""

    def __init__(self, taken: Hashes) -> None:
        self._taken = np.sort(taken)

    def claim(self, wanted: Hashes) -> tuple[Hashes, Indices]:
        """Give out ids in order. Return their hashes, and the number added to each, or 0 where it was free."""
        order = np.argsort(wanted, kind="stable")
        ranked = wanted[order]
        is_repeat = contains(self._taken, ranked)
        is_repeat[1:] |= ranked[1:] == ranked[:-1]
        self._add(ranked[~is_repeat])
        given, numbers = wanted.copy(), np.zeros(len(wanted), np.int32)
        previous, number = None, 0
        for index, base in zip(order[is_repeat], map(int, ranked[is_repeat]), strict=True):
            number = number + 1 if base == previous else 2
            while self._has(repeat_hash(base, number)):
                number += 1
            given[index], numbers[index], previous = repeat_hash(base, number), number, base
        self._add(np.sort(given[numbers > 0]))
        return given, numbers

    def _has(self, value: int) -> bool:
        at = self._taken.searchsorted(np.uint64(value))
        return bool(at < len(self._taken) and self._taken[at] == value)

    def _add(self, sorted_hashes: Hashes) -> None:
        if len(sorted_hashes):
            self._taken = np.insert(self._taken, np.searchsorted(self._taken, sorted_hashes), sorted_hashes)
