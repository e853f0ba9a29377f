"""Lays the pictures of a batch out as the normalised arrays that models take."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from patchweave.plan.geometry import View
from patchweave.plan.profile import Patching
from patchweave.samples import Kind

Floats = NDArray[np.float32]


class Visual(Protocol):
    """An item of a batch."""

    @property
    def kind(self) -> Kind: ...
    @property
    def width(self) -> int: ...
    @property
    def height(self) -> int: ...
    @property
    def grid(self) -> tuple[int, int, int]: ...
    @property
    def views(self) -> tuple[View, ...]: ...
    @property
    def tokens(self) -> NDArray[Any]:
        """The store's rows: uint8 patches, or what follows the connector."""

    def view_pixels(self) -> Sequence[NDArray[np.uint8]]:
        """Return (frames, height, width, 3) for each view."""


def count_pictures(item: Visual) -> int:
    return item.grid[0] * len(item.views)


def scale_and_shift(patching: Patching, kind: Kind) -> tuple[Floats, Floats]:
    """Return, for each channel, what a byte is multiplied by and what is then added."""
    mean, std = patching.mean, patching.std
    if kind == "video":
        mean, std = patching.video_mean or mean, patching.video_std or std
    return (1 / 255 / np.array(std)).astype(np.float32), (-np.array(mean) / std).astype(np.float32)


def write_pictures(item: Visual, patching: Patching, out: Floats) -> None:
    """Normalise an item's views, frame by frame, into the top left of the first (3, height, width) arrays of `out`."""
    scale, shift = scale_and_shift(patching, item.kind)
    pictures = (picture for frame in zip(*item.view_pixels(), strict=True) for picture in frame)
    for picture, planes in zip(pictures, out, strict=False):
        for channel, plane in enumerate(planes[:, : picture.shape[0], : picture.shape[1]]):
            # A plane at a time, so that it is still in the cache for the second and third pass.
            plane[...] = picture[:, :, channel]
            plane *= scale[channel]
            plane += shift[channel]


def grouped(groups: Sequence[Sequence[Visual]], patching: Patching) -> Floats:
    """Return (groups, pictures, 3, height, width), with zeros wherever a group or a picture is smaller."""
    views = [item.views[0] for group in groups for item in group]
    size = (max(view.rows for view in views) * patching.patch, max(view.columns for view in views) * patching.patch)
    values = np.zeros((len(groups), max(sum(map(count_pictures, group)) for group in groups), 3, *size), np.float32)
    for group, room in zip(groups, values, strict=True):
        for item in group:
            write_pictures(item, patching, room)
            room = room[count_pictures(item) :]
    return values


def stacked(items: Sequence[Visual], patching: Patching) -> Floats:
    """Return (pictures, 3, height, width) for all views of all frames."""
    return np.asarray(grouped([items], patching)[0])
