"""The terms in which decoders are told what to draw: a picture's orientation, and the canvas of each view."""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from patchweave.plan.geometry import View
from patchweave.plan.profile import Filter, Patching

Pixels = NDArray[np.uint8]  # (height, width, 3), sRGB
Size = tuple[int, int]  # width, height
Box = tuple[int, int, int, int]  # left, top, right, bottom


class Orientation(NamedTuple):
    """What makes a stored picture upright, in this order."""

    transpose: bool = False
    flip_x: bool = False
    flip_y: bool = False

    def sides(self, width: int, height: int) -> Size:
        return (height, width) if self.transpose else (width, height)

    def apply(self, pixels: Pixels) -> Pixels:
        pixels = pixels.swapaxes(0, 1) if self.transpose else pixels
        return pixels[:: -1 if self.flip_y else 1, :: -1 if self.flip_x else 1]


class Scaling(NamedTuple):
    """How the whole upright picture is resized."""

    size: Size
    filter: Filter
    via: tuple[Size, ...] = ()  # sizes that it goes through first
    square_fill: tuple[int, ...] = ()  # if given, it is first centred on a square of this colour


class Canvas(NamedTuple):
    """One view: a box of the scaled picture. What reaches past the picture is filled."""

    scaling: Scaling
    box: Box
    fill: tuple[int, ...] = (0, 0, 0)


@functools.lru_cache(maxsize=1024)
def canvas_for(patching: Patching, view: View) -> Canvas:
    place = view.placement
    box = (place.left, place.top, place.left + view.columns * patching.patch, place.top + view.rows * patching.patch)
    size, means = (place.width, place.height), np.clip(patching.mean, 0, 1) * 255
    if view.pad == "square":  # transformers rounds this colour down
        return Canvas(Scaling(size, patching.filter, square_fill=tuple(map(int, means))), box)
    canvas = Canvas(Scaling(size, patching.filter, view.via), box)
    return canvas if view.pad == "black" else canvas._replace(fill=tuple(map(round, means)))
