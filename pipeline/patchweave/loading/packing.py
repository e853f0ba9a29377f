"""Groups samples into rows, from their lengths alone."""

import itertools
from bisect import bisect_right

import numpy as np

from patchweave.plan.facts import Integers


def pack(lengths: Integers, context: int, items: Integers | None = None, max_items: int = 0) -> tuple[Integers, Integers]:
    """Indices into `lengths` row after row, and the number in each row. Every sample must fit a row alone.

    A row starts with the longest sample left, which is the hardest to place. It then takes samples that divide its
    remaining room into near-average lengths, so that its last gap is of a size that some sample matches exactly.
    """
    if items is None or not max_items:
        items, max_items = np.zeros_like(lengths), 0
    waiting: dict[int, dict[int, list[int]]] = {}  # by item count, then by length
    order = np.lexsort((-np.arange(len(lengths)), lengths, items))
    keys = np.stack([items[order], lengths[order]], axis=1)
    edges = [0, *(np.flatnonzero(np.diff(keys, axis=0).any(axis=1)) + 1).tolist(), len(order)]
    ordered = order.tolist()
    for (start, stop), (count, length) in zip(itertools.pairwise(edges), keys[edges[:-1]].tolist() if ordered else (), strict=False):
        waiting.setdefault(count, {})[length] = ordered[start:stop]
    classes = [(count, list(by_length), by_length) for count, by_length in waiting.items()]

    members: list[int] = []
    sizes = []
    left, tokens_left = len(ordered), int(lengths.sum())
    while left:
        room, item_room, aim, first = context, max_items, context, left
        while left:
            best = None
            for entry in classes:
                count, available, _ = entry
                if count <= item_room and available and available[0] <= room:
                    place = _nearest(available, aim, room)
                    if best is None or abs(available[place] - aim) <= abs(best[0][1][best[1]] - aim):
                        best = (entry, place)
            if best is None:
                break
            (count, available, by_length), place = best
            length = available[place]
            members.append(by_length[length].pop())
            if not by_length[length]:
                del available[place]
            room, item_room, left, tokens_left = room - length, item_room - count, left - 1, tokens_left - length
            if not room:
                break
            aim = room // max(1, round(room * left / (tokens_left or 1)))
        sizes.append(first - left)
    return np.array(members, np.int64), np.array(sizes, np.int64)


def _nearest(available: list[int], aim: int, room: int) -> int:
    above = bisect_right(available, aim)
    if above == 0:
        return 0
    if above < len(available) and available[above] <= room and available[above] - aim < aim - available[above - 1]:
        return above
    return above - 1
