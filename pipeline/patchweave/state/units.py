"""Cuts inputs into units. The cuts depend on the inputs alone, never on the number of workers."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from patchweave.state.inputs import Indices

Seconds = NDArray[np.floating]

_LEAST_SECONDS, _MOST_SECONDS = 0.1, 3.0
_UNITS_AHEAD = 12  # a unit is this share of what is left, so units shrink and all workers end together
_GROUP_SECONDS, _GROUP_INPUTS = 30, 4096  # past these, inputs that share media are parted after all
_MOST_THREADS = 8


def cut_units(seconds: Seconds, groups: Indices, max_inputs: int, is_last: bool) -> Iterator[Indices]:
    """Yield the indices of each unit's inputs. A group stays together, wherever its members stand.

    If nothing follows these inputs, units shrink towards the end.
    """
    order = np.argsort(groups, kind="stable").astype(np.int32)
    edges = _group_edges(seconds[order], groups[order])
    done = np.zeros(len(edges))
    np.cumsum(np.add.reduceat(seconds[order], edges[:-1]), dtype=np.float64, out=done[1:])
    start = 0
    while start < len(edges) - 1:
        share = (done[-1] - done[start]) / _UNITS_AHEAD if is_last else _MOST_SECONDS
        target = min(_MOST_SECONDS, max(_LEAST_SECONDS, share))
        stop = min(int(np.searchsorted(done, done[start] + target)), len(edges) - 1)
        stop -= bool(done[stop] - done[stop - 1] >= target)  # a long video is a unit of its own
        stop = max(start + 1, min(stop, int(np.searchsorted(edges, edges[start] + max_inputs, side="right")) - 1))
        yield np.sort(order[edges[start] : edges[stop]])
        start = stop


def _group_edges(seconds: Seconds, groups: Indices) -> Indices:
    """Return where a unit may end. One logo on every page must not make a whole corpus one unit."""
    edges = np.flatnonzero(np.concatenate([[True], groups[1:] != groups[:-1], [True]])).astype(np.int32)
    totals = np.add.reduceat(seconds, edges[:-1])
    extra = []
    for group in np.flatnonzero((totals > _GROUP_SECONDS) | (np.diff(edges) > _GROUP_INPUTS)):
        start, stop = edges[group : group + 2]
        # The first member's work is not counted, or each question after one long video would decode it again.
        spent = np.cumsum(seconds[start + 1 : stop]) / _GROUP_SECONDS + np.arange(stop - start - 1) / _GROUP_INPUTS
        extra.append(start + 1 + np.flatnonzero(np.diff(spent.astype(int), prepend=0)))
    return np.sort(np.concatenate([edges, *extra])) if extra else edges


def threads_for(seconds: float, seconds_left: float, workers: int) -> int:
    """Give a unit threads only for the cores that the work left, its own included, would otherwise leave idle."""
    return max(1, min(workers, _MOST_THREADS, round(workers * seconds / max(seconds, seconds_left))))
