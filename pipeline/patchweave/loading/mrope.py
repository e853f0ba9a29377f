"""Qwen's positions of time, row and column."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from patchweave.plan.facts import Integers


def mrope_positions(is_visual: NDArray[np.bool_], items: Sequence[tuple[int, int, int, float]]) -> Integers:
    """(3, positions) for one sample. Each item is its end, its rows and columns of tokens, and the ticks in a step."""
    positions = np.empty((3, len(is_visual)), np.int64)
    edges = np.flatnonzero(np.diff(is_visual, prepend=False, append=False)).reshape(-1, 2).tolist()
    done = cursor = number = 0
    for start, stop in edges:  # Qwen3-VL has a run for each step
        while items[number][0] < stop:
            number += 1
        _, rows, columns, ticks = items[number]
        positions[:, done:start] = cursor + np.arange(start - done)
        places = np.indices(((stop - start) // (rows * columns), rows, columns)).reshape(3, -1)
        places[0] = places[0] * ticks + 1e-6
        positions[:, start:stop] = cursor + start - done + places
        cursor, done = int(positions[:, start:stop].max()) + 1, stop
    positions[:, done:] = cursor + np.arange(len(is_visual) - done)
    return positions
