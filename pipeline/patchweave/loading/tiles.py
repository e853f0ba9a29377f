"""Puts an item's tiles back together."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from patchweave.plan.geometry import View

Box = tuple[slice, slice, slice]  # of (frames, height, width, 3)


def scales_of(views: Sequence[View]) -> list[list[int]]:
    """The indices of views, grouped by the scaled picture that they are cut from: the tiles, and the overview."""
    scales = defaultdict(list)
    for number, view in enumerate(views):
        scales[view.placement.width, view.placement.height, view.via, view.pad].append(number)
    return list(scales.values())


def tile_grid(views: Sequence[View], scale: Sequence[int]) -> tuple[int, int]:
    """The rows and columns of tiles at one scale."""
    return len({views[n].placement.top for n in scale}), len({views[n].placement.left for n in scale})


def stitch(
    views: Sequence[View], pixels: Sequence[NDArray[np.uint8]], scale: Sequence[int]
) -> tuple[NDArray[np.uint8], list[Box]]:
    """The frames of one scale as whole pictures, and where each of its views lies in them."""
    corners = np.array([(views[n].placement.top, views[n].placement.left) for n in scale])
    corners -= corners.min(axis=0)
    ends = corners + np.array([pixels[n].shape[1:3] for n in scale])
    boxes = [np.s_[:, top:bottom, left:right] for top, left, bottom, right in np.hstack([corners, ends]).tolist()]
    whole = np.zeros((len(pixels[0]), *ends.max(axis=0), 3), np.uint8)
    for number, box in zip(scale, boxes, strict=True):
        whole[box] = pixels[number]
    return whole, boxes
