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
        ranked = np.sort(taken)  # a stopped build's edit has the id of the input that it replaces
        self._taken = np.delete(ranked, np.flatnonzero(ranked[1:] == ranked[:-1]))

    def claim(self, wanted: Hashes) -> tuple[Hashes, Indices]:
        """Give out ids in order. Return their hashes, and the number added to each, or 0 where it was free."""
        order = np.argsort(wanted, kind="stable")
        ranked = wanted[order]
        is_repeat = contains(self._taken, ranked)
        is_repeat[1:] |= ranked[1:] == ranked[:-1]
        self._add(ranked[~is_repeat])
        bases, repeats = ranked[is_repeat], order[is_repeat]
        seconds = repeat_hash(bases, 2)  # the hashes of `#3`, `#4` and so on follow each of these
        steps = self._steps_to_free(seconds, np.arange(len(bases)) - np.searchsorted(bases, bases))
        given, numbers = wanted.copy(), np.zeros(len(wanted), np.int32)
        given[repeats], numbers[repeats] = seconds + steps.astype(np.uint64), 2 + steps
        self._add(np.sort(given[repeats]))
        return given, numbers

    def _steps_to_free(self, starts: Hashes, skipped: Indices) -> Indices:
        """Return how far each start is from a hash that is free, after passing over `skipped` other free ones."""
        first = np.searchsorted(self._taken, starts)
        # A bisection for the number of taken hashes on the way, which grows by doubling since it is mostly small.
        passed, stride = np.zeros_like(first), np.ones_like(first)
        while stride.any():
            count = passed + stride
            is_inside = (stride > 0) & (first + count <= len(self._taken))
            distance = self._taken.take(first + count - 1, mode="clip") - starts
            is_passed = is_inside & (distance < (skipped + count).astype(np.uint64))
            passed, stride = np.where(is_passed, count, passed), np.where(is_passed, 2 * stride, stride // 2)
        return skipped + passed

    def _add(self, sorted_hashes: Hashes) -> None:
        if len(sorted_hashes):  # in place, since a copy would double the driver's largest array
            self._taken.resize(len(self._taken) + len(sorted_hashes), refcheck=False)
            self._taken[-len(sorted_hashes) :] = sorted_hashes
            self._taken.sort(kind="stable")  # which merges two sorted runs in one pass
