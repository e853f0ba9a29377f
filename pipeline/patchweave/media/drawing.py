"""Draws one decoded picture on the canvases of its views, scaling it once for all views that share a scale."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from patchweave.errors import SampleError
from patchweave.media.canvas import Box, Canvas, Pixels, Scaling, Size
from patchweave.media.resize import Resizable
from patchweave.plan.profile import Filter

Scale = Callable[[Size, Filter, Box], Pixels]  # a decoder's part: one box of its picture at that size, upright, in sRGB

_MAX_SCALED_PIXELS = 80_000_000


def draw(canvases: Sequence[Canvas], source: Size, scale: Scale) -> list[Pixels]:
    """Return each canvas's pixels. Only the part of the picture that some canvas shows is scaled."""
    regions: dict[Scaling, Box] = {}
    for scaling, (left, top, right, bottom), _ in canvases:
        width, height = scaling.size
        seen = regions.get(scaling, (width, height, 0, 0))
        start = max(0, min(left, seen[0])), max(0, min(top, seen[1]))
        regions[scaling] = (*start, min(width, max(right, seen[2])), min(height, max(bottom, seen[3])))
    scaled: dict[Scaling, Pixels] = {}
    shared: dict[tuple[Size, ...], Resizable] = {}  # the picture after each series of steps
    has_series = any(scaling.via for scaling in regions)
    for scaling, (left, top, right, bottom) in regions.items():
        steps = resize_steps(scaling, source)
        if has_series and math.prod(steps[0]) > math.prod(source):  # turn it and convert its colours while it is small
            steps = (source, *steps)
        if len(steps) == 1 and not has_series:
            scaled[scaling] = scale(scaling.size, scaling.filter, regions[scaling])
        else:
            scaled[scaling] = _after(steps, scaling, source, scale, shared).pixels()[top:bottom, left:right]
    return [_cut(scaled[canvas.scaling], regions[canvas.scaling], canvas.box, canvas.fill) for canvas in canvases]


@functools.lru_cache(maxsize=1024)
def resize_steps(scaling: Scaling, source: Size) -> tuple[Size, ...]:
    """Return the sizes that a picture is resized to, one after the other."""
    width, height = source
    if scaling.square_fill and width != height:
        # The long side shrinks before the short one is padded, since a thin picture's square is huge.
        long_side = min(max(source), scaling.size[height > width])
        refuse_thin((long_side, max(source)))
        return (long_side, height) if width > height else (width, long_side), scaling.size
    return tuple(size for size, _ in itertools.groupby((*scaling.via, scaling.size)))


def whole_canvas(canvases: Sequence[Canvas], source: Size) -> Canvas:
    """Choose one uncropped picture from which all these canvases can be drawn: at their scale, if they share one."""
    scaling = canvases[0].scaling
    if any(canvas.scaling != scaling for canvas in canvases) or len(resize_steps(scaling, source)) > 1:
        return Canvas(Scaling(source, scaling.filter), (0, 0, *source))
    refuse_thin(scaling.size)
    return Canvas(Scaling(scaling.size, scaling.filter), (0, 0, *scaling.size))


def refuse_thin(scaled: Size) -> None:
    if scaled[0] * scaled[1] > _MAX_SCALED_PIXELS:
        raise SampleError("limit", "it is too thin to be scaled for this model")


def _after(
    steps: tuple[Size, ...], scaling: Scaling, source: Size, scale: Scale, shared: dict[tuple[Size, ...], Resizable]
) -> Resizable:
    """Return the whole picture after those steps."""
    if steps not in shared and len(steps) == 1:
        shared[steps] = Resizable.of(scale(steps[0], scaling.filter, (0, 0, *steps[0])))
    elif steps not in shared:
        picture = _after(steps[:-1], scaling, source, scale, shared)
        if scaling.square_fill:
            side, (width, height) = max(source), steps[-2]
            left, top = ((side - length) // 2 for length in source)
            square = (0, -top, width, side - top) if source[0] == side else (-left, 0, side - left, height)
            picture = Resizable.of(_cut(picture.pixels(), (0, 0, width, height), square, scaling.square_fill))
        shared[steps] = picture.resized(steps[-1], scaling.filter)
    return shared[steps]


def _cut(pixels: Pixels, region: Box, box: Box, fill: tuple[int, ...]) -> Pixels:
    """Take a box out of the pixels of `region`, and fill what lies outside them."""
    left, top, right, bottom = (edge - origin for edge, origin in zip(box, region[:2] * 2, strict=True))
    shown = pixels[max(0, top) : max(0, bottom), max(0, left) : max(0, right)]
    if shown.shape[:2] == (bottom - top, right - left):
        return shown
    padded = np.tile(np.array(fill, np.uint8), (bottom - top, right - left, 1))
    padded[max(0, -top) :, max(0, -left) :][: shown.shape[0], : shown.shape[1]] = shown
    return padded
