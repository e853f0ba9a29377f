"""Groups samples into rows, from their sizes alone."""

import itertools
from bisect import bisect_right
from collections import defaultdict

import numpy as np

from patchweave.plan.facts import Integers

_NEARLY_FULL = 200  # a gap of one part in this many is not worth a further search


def pack(
    lengths: Integers, context: int, items: Integers | None = None, max_items: int = 0
) -> tuple[Integers, Integers]:
    """Indices into `lengths` row after row, and the number in each row. Every sample must fit a row alone.

    A row takes lengths as they come while it has room to spare, and ends on a pair chosen to fill it. Taking the
    longest first would leave only middling lengths for the last rows, and those fit badly.
    """
    sizes: list[int] = lengths.tolist()
    counts: list[int] = items.tolist() if items is not None and max_items else [0] * len(sizes)
    waiting: dict[int, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))  # by item count and length
    for index in reversed(range(len(sizes))):
        waiting[counts[index]][sizes[index]].append(index)
    shelves = [(count, sorted(waiting[count]), waiting[count]) for count in sorted(waiting, reverse=True)]
    arrivals = itertools.cycle(sizes)
    members: list[int] = []
    row_sizes = []
    left, tokens_left = len(sizes), sum(sizes)
    while left:
        room, item_room, left_before = context, max_items, left
        while left and room:
            mean = tokens_left / left
            aim = min(next(arrivals), room - 1.5 * mean) if room > 2.5 * mean else 0
            best, best_length, best_place = None, 0, 0
            for shelf in shelves:
                count, available, _ = shelf
                if count <= item_room and available and available[0] <= room:
                    place = max(0, bisect_right(available, aim) - 1) if aim else _closing(available, room, context)
                    if best is None or abs(available[place] - (aim or room)) < abs(best_length - (aim or room)):
                        best, best_length, best_place = shelf, available[place], place
            if best is None:
                break
            count, available, by_length = best
            members.append(by_length[best_length].pop())
            if not by_length[best_length]:
                del available[best_place]
            room, item_room = room - best_length, item_room - count
            left, tokens_left = left - 1, tokens_left - best_length
        row_sizes.append(left_before - left)
    return np.array(members, np.int64), np.array(row_sizes, np.int64)


def _closing(available: list[int], room: int, context: int) -> int:
    """A length that fills the row, or else the longest that leaves room for another."""
    place = bisect_right(available, room) - 1
    if room - available[place] <= context // _NEARLY_FULL or room < 2 * available[0]:
        return place
    return bisect_right(available, room - available[0]) - 1
