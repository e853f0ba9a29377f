"""Which item each position of one sample looks at."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

Attachment = NDArray[np.int16]


def attach_previous(item_starts: Sequence[int], length: int) -> Attachment:
    """Give k to the positions from the k-th tag up to the next tag, and 0 to those before the first."""
    edges = [0, *item_starts, length]
    return np.arange(len(edges) - 1, dtype=np.int16).repeat([b - a for a, b in pairwise(edges)])


def attach_next(item_stops: Sequence[int], length: int) -> Attachment:
    """Give k to the positions up to the end of the k-th item, and 0 to those after the last."""
    return (attach_previous(item_stops, length) + 1) % (len(item_stops) + 1)


def dense_mask(attachment: NDArray[np.integer], items: int) -> NDArray[np.bool_]:
    """Expand attachment to a mask of shape (..., positions, items)."""
    return np.asarray(attachment[..., None] == np.arange(1, items + 1))
