"""Flamingo's random window of a long sample."""

import bisect
from collections.abc import Sequence
from typing import NamedTuple


class Window(NamedTuple):
    start: int
    stop: int
    first_item: int
    stop_item: int


def choose_window(
    length: int, item_starts: Sequence[int], item_stops: Sequence[int], context: int, max_items: int | None, draw: int
) -> Window:
    """Never cuts inside an item, and ends before the first item past the limit, whose text would lack its picture."""
    start = draw % (max(0, length - context) + 1)
    first = bisect.bisect_right(item_stops, start)
    if first < len(item_starts):
        start = min(start, item_starts[first])
    stop = min(length, start + context)
    last = min(bisect.bisect_right(item_stops, stop), first + (max_items or len(item_stops)))
    if last < len(item_starts):
        stop = min(stop, item_starts[last])
    return Window(start, stop, first, last)
