"""From a stored picture to the upright, placed pixels that become patches."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from patchweave.plan.geometry import Placement, View
from patchweave.plan.profile import Filter, Patching

Pixels = NDArray[np.uint8]  # (height, width, 3), sRGB


class Orientation(NamedTuple):
    """What makes a stored picture upright, in this order."""

    transpose: bool = False
    flip_x: bool = False
    flip_y: bool = False

    def sides(self, width: int, height: int) -> tuple[int, int]:
        return (height, width) if self.transpose else (width, height)

    def apply(self, pixels: Pixels) -> Pixels:
        pixels = pixels.swapaxes(0, 1) if self.transpose else pixels
        return pixels[:: -1 if self.flip_y else 1, :: -1 if self.flip_x else 1]


@dataclass(frozen=True, slots=True)
class Canvas:
    width: int
    height: int
    placement: Placement
    filter: Filter
    fill: tuple[int, ...]

    @property
    def visible(self) -> tuple[int, int, int, int]:
        """Left, top, width and height of the part of the scaled picture that lands on the canvas."""
        place = self.placement
        left, top = max(0, place.left), max(0, place.top)
        right, bottom = min(place.width, place.left + self.width), min(place.height, place.top + self.height)
        return left, top, right - left, bottom - top

    def padded(self, visible: Pixels) -> Pixels:
        if visible.shape[:2] == (self.height, self.width):
            return visible
        pixels = np.full((self.height, self.width, 3), self.fill, np.uint8)
        left, top = max(0, -self.placement.left), max(0, -self.placement.top)
        pixels[top : top + visible.shape[0], left : left + visible.shape[1]] = visible
        return pixels


@functools.lru_cache(maxsize=1024)
def canvas_for(patching: Patching, view: View) -> Canvas:
    fill = tuple(min(255, max(0, round(255 * mean))) for mean in patching.mean)
    return Canvas(view.columns * patching.patch, view.rows * patching.patch, view.placement, patching.filter, fill)
