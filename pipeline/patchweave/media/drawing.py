"""Draws one decoded picture on the canvases of its views, scaling it once for all views that share a scale."""

from collections.abc import Callable, Sequence

import numpy as np

from patchweave.media.canvas import Box, Canvas, Pixels, Scaling

Scale = Callable[[Scaling, Box], Pixels]  # a decoder's part: one box of its picture at that scale, upright and in sRGB


def draw(canvases: Sequence[Canvas], scale: Scale) -> list[Pixels]:
    """Return each canvas's pixels. Only the part of the picture that some canvas shows is scaled."""
    regions: dict[Scaling, Box] = {}
    for scaling, (left, top, right, bottom), _ in canvases:
        width, height = scaling.size
        seen = regions.get(scaling, (width, height, 0, 0))
        start = max(0, min(left, seen[0])), max(0, min(top, seen[1]))
        regions[scaling] = (*start, min(width, max(right, seen[2])), min(height, max(bottom, seen[3])))
    scaled = {scaling: scale(scaling, region) for scaling, region in regions.items()}
    return [_cut(scaled[canvas.scaling], regions[canvas.scaling], canvas) for canvas in canvases]


def _cut(pixels: Pixels, region: Box, canvas: Canvas) -> Pixels:
    """Take a canvas's box out of the pixels of `region`, and fill what lies outside them."""
    left, top, right, bottom = (edge - origin for edge, origin in zip(canvas.box, region[:2] * 2, strict=True))
    shown = pixels[max(0, top) : max(0, bottom), max(0, left) : max(0, right)]
    if shown.shape[:2] == (bottom - top, right - left):
        return shown
    padded = np.full((bottom - top, right - left, 3), canvas.fill, np.uint8)
    padded[max(0, -top) :, max(0, -left) :][: shown.shape[0], : shown.shape[1]] = shown
    return padded
