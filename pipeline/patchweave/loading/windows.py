"""Flamingo's random window of a long sample."""

import bisect
from collections.abc import Sequence


def choose_window(
    length: int, item_starts: Sequence[int], item_stops: Sequence[int], context: int, max_items: int | None, draw: int
) -> tuple[slice, slice]:
    """The positions and the items in the window that the random number `draw` picks.

    It first picks a run of `max_items` items with their text, and then `context` positions of that run. It never cuts
    inside an item, and ends before the first item that it leaves out, whose text would lack its picture.
    """
    count = len(item_starts)
    most = min(count, max_items or count)
    draw, skipped = divmod(draw, count - most + 1)
    low = item_starts[skipped] if skipped else 0
    high = item_starts[skipped + most] if skipped + most < count else length
    start = low + draw % (max(0, high - low - context) + 1)
    first = bisect.bisect_right(item_stops, start)
    if first < count:
        start = min(start, item_starts[first])
    stop = min(high, start + context)
    last = bisect.bisect_right(item_stops, stop)
    if last < count:
        stop = min(stop, item_starts[last])
    return slice(start, stop), slice(first, last)
