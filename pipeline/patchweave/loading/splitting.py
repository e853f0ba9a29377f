"""Decides which side of a held-out split each sample is on, from its items and the shard that it came in."""

import itertools

import numpy as np
from numpy.typing import NDArray

from patchweave.plan.facts import Integers
from patchweave.plan.groups import Indices, linked_groups

Keys = NDArray[np.uint64]

# Bit flags, so that an input which touches both sides comes out as NEITHER.
TRAIN, HELD, NEITHER = 1, 2, 3


def choose_sides(owners: Integers, keys: Keys, shard_starts: Integers, share: float, salt: int) -> NDArray[np.uint8]:
    """TRAIN, HELD or NEITHER for each input.

    Input `owners[i]` holds the item with the hash `keys[i]`. `owners` ascends and names every input. The inputs from
    `shard_starts[s]` to `shard_starts[s + 1]` came in shard `s`. A shard's sides depend on it and the shards before it
    alone, so they stay as they are when the dataset grows.
    """
    count = int(shard_starts[-1])
    by_key = keys.argsort()
    is_new_key = np.diff(keys[by_key], prepend=~keys[by_key[:1]]) != 0
    if is_new_key.all() and len(keys) == count:
        return _draw(keys, share, salt)
    items = np.empty(len(keys), np.int64)
    items[by_key] = np.cumsum(is_new_key) - 1

    sides, item_sides = np.zeros(count, np.uint8), np.zeros(int(is_new_key.sum()), np.uint8)
    groups = _groups(owners, items, shard_starts)
    lowest = np.full(count, np.iinfo(np.uint64).max, np.uint64)
    np.minimum.at(lowest, groups[owners], keys)
    drawn = _draw(lowest, share, salt)[groups]
    inherited = np.zeros(count, np.uint8)  # for each group
    for start, stop in itertools.pairwise(np.searchsorted(owners, shard_starts).tolist()):
        own, held = owners[start:stop], items[start:stop]
        known = np.flatnonzero(item_sides[held])
        np.bitwise_or.at(inherited, groups[own[known]], item_sides[held[known]])
        taken = inherited[groups[own]]
        sides[own] = np.where(taken, taken, drawn[own])
        is_clear = taken != NEITHER
        item_sides[held[is_clear]] = sides[own[is_clear]]
        if not is_clear.all():
            _settle_one_by_one(own[~is_clear], held[~is_clear], drawn, sides, item_sides)
    return sides


def _draw(keys: Keys, share: float, salt: int) -> NDArray[np.uint8]:
    """A side for each key, from SplitMix64's mixing function."""
    bits = keys + np.uint64(salt)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ bits >> np.uint64(shift)) * np.uint64(factor)
    return np.where(bits >> np.uint64(11) < share * 2**53, np.uint8(HELD), np.uint8(TRAIN))


def _groups(owners: Integers, items: Integers, shard_starts: Integers) -> Indices:
    """For each input, the first input of its shard that a chain of shared items leads to."""
    count = int(shard_starts[-1])
    sorted_items, holders = np.divmod(np.sort(items * count + owners), count)
    shards = np.repeat(np.arange(len(shard_starts) - 1), np.diff(shard_starts))[holders]
    is_link = (np.diff(sorted_items) == 0) & (np.diff(shards) == 0)
    return linked_groups(count, holders[:-1][is_link], holders[1:][is_link])


def _settle_one_by_one(
    owners: Integers, items: Integers, drawn: NDArray[np.uint8], sides: NDArray[np.uint8], item_sides: NDArray[np.uint8]
) -> None:
    """Place the inputs of groups that touch both sides, so that only those which join the sides are left out."""
    inputs, starts = np.unique(owners, return_index=True)
    waiting = zip(inputs.tolist(), np.split(items, starts[1:]), strict=True)
    for owner, own in sorted(waiting, key=lambda entry: not item_sides[entry[1]].any()):
        sides[owner] = np.bitwise_or.reduce(item_sides[own]) or drawn[owner]
        if sides[owner] != NEITHER:
            item_sides[own] = sides[owner]
