"""Pixels to patches and back. Patches run left to right and top to bottom, in blocks of merge x merge."""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from patchweave.media.canvas import Pixels
from patchweave.plan.profile import Patching, PatchOrder

Bytes = NDArray[np.uint8]
Array = TypeVar("Array", bound=NDArray[Any])


def patchify(frames: Sequence[Pixels], patching: Patching, order: PatchOrder) -> Bytes:
    """Cut one time step into (rows * columns, patch_length). A short step repeats its last frame.

    Inside a patch the order is channel, frame, y, x, or else frame, y, x, channel.
    """
    side, merge = patching.patch, patching.merge
    rows, columns = frames[0].shape[0] // side, frames[0].shape[1] // side
    line = np.dtype((np.void, 3 * side))  # copying a patch's line as one element is several times faster
    lines = np.empty((rows // merge, columns // merge, merge, merge, len(frames), side), line)
    for index, frame in enumerate(frames):
        source = np.ascontiguousarray(frame).reshape(-1).view(line)
        blocks = source.reshape(rows // merge, merge, side, columns // merge, merge)
        lines[..., index, :] = blocks.transpose(0, 3, 1, 4, 2)
    planes = 3 if order == "channels-first" else 1
    patches = np.ascontiguousarray(lines.view(np.uint8).reshape(rows * columns, -1, planes).swapaxes(1, 2))
    if missing := patching.temporal - len(frames):
        copies = [1] * (len(frames) - 1) + [1 + missing]
        patches = patches.reshape(rows * columns, planes, len(frames), -1).repeat(copies, axis=2)
    return patches.reshape(rows * columns, -1)


def patchify_item(frames: Sequence[Sequence[Pixels]], patching: Patching) -> Bytes:
    """Cut the views of all frames into patches, step by step and view by view."""
    steps = (frames[first : first + patching.temporal] for first in range(0, len(frames), patching.temporal))
    views = (view for step in steps for view in zip(*step, strict=True))
    return np.concatenate([patchify(view, patching, patching.order) for view in views])


def repeat_in_time(patches: Bytes, patching: Patching) -> Bytes:
    """Make the patches of a whole time step from those of its one frame."""
    planes = patches.reshape(len(patches), 3 if patching.order == "channels-first" else 1, 1, -1)
    return planes.repeat(patching.temporal, axis=2).reshape(len(patches), -1)


def unpatchify(patches: Bytes, grid: tuple[int, int, int], patching: Patching) -> Bytes:
    """Join patches into (frames, height, width, 3), repeated frames included."""
    steps, rows, columns = grid
    side, merge, temporal = patching.patch, patching.merge, patching.temporal
    blocks = (steps, rows // merge, columns // merge, merge, merge)
    if patching.order == "channels-first":
        pixels = patches.reshape(*blocks, 3, temporal, side, side).transpose(0, 6, 1, 3, 7, 2, 4, 8, 5)
    else:
        pixels = patches.reshape(*blocks, temporal, side, side, 3).transpose(0, 5, 1, 3, 6, 2, 4, 7, 8)
    return pixels.reshape(steps * temporal, rows * side, columns * side, 3)


def in_patch_order(values: Array, merge: int) -> Array:
    """Reorder (rows, columns, n) as (rows * columns, n), in the order of patches."""
    rows, columns, length = values.shape
    blocks = values.reshape(rows // merge, merge, columns // merge, merge, length).swapaxes(1, 2)
    return blocks.reshape(rows * columns, length)  # type: ignore[return-value]
