"""ICC profiles, wide gamuts and HDR to sRGB. All of it runs after resizing, on few pixels."""

import functools
import io
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms

from patchweave.media.canvas import Pixels

# Code points of ITU-T H.273.
_PQ, _HLG = 16, 18
_TO_BT709 = {
    9: ((1.6605, -0.5876, -0.0728), (-0.1246, 1.1329, -0.0083), (-0.0182, -0.1006, 1.1187)),  # BT.2020
    12: ((1.2249, -0.2249, 0.0), (-0.0421, 1.0421, 0.0), (-0.0196, -0.0786, 1.0983)),  # Display P3
}
_WHITE_NITS = 203  # ITU-R BT.2408
_KNEE = 0.75  # light up to here is left alone; everything brighter shares the rest of the range
_LEVELS = 2**14


def needs_conversion(transfer: int, primaries: int) -> bool:
    return transfer in (_PQ, _HLG) or primaries in _TO_BT709


def to_srgb(signal: NDArray[np.uint16], transfer: int, primaries: int) -> Pixels:
    """Convert full-range R'G'B'. FFmpeg can do this too, but takes two seconds to prepare for each new size."""
    light = _light_table(transfer)[signal]
    hdr = transfer in (_PQ, _HLG)
    if transfer == _HLG:  # its system gamma on a 1,000-nit display
        light *= (light @ np.array([0.2627, 0.678, 0.0593], np.float32))[..., None] ** 0.2 * (1000 / _WHITE_NITS)
    if matrix := _TO_BT709.get(9 if hdr and primaries == 2 else primaries):
        light = light @ np.array(matrix, np.float32).T
    if hdr:
        # One factor for all three channels keeps the hue.
        peak = np.maximum(np.maximum(light[..., 0], light[..., 1]), np.maximum(light[..., 2], _KNEE))[..., None]
        excess = (peak - _KNEE) / (1 - _KNEE)
        light *= (_KNEE + (1 - _KNEE) * excess / (1 + excess)) / peak
    return np.asarray(_srgb_table()[(light.clip(0, 1) * (_LEVELS - 1) + 0.5).astype(np.uint16)])


@functools.cache
def _light_table(transfer: int) -> NDArray[np.float32]:
    signal = np.linspace(0, 1, 2**16)
    if transfer == _PQ:
        power = signal ** (1 / 78.84375)
        nits = 10_000 * (np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)) ** (1 / 0.1593017578125)
        light = nits / _WHITE_NITS
    elif transfer == _HLG:
        light = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    else:
        light = np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    return np.asarray(light, np.float32)


@functools.cache
def _srgb_table() -> Pixels:
    light = np.linspace(0, 1, _LEVELS)
    signal = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return np.asarray((255 * signal).round(), np.uint8)


def mode_of(profile: bytes) -> str:
    """Return the Pillow mode of the pictures that an ICC profile is for."""
    return {b"GRAY": "L", b"CMYK": "CMYK"}.get(profile[16:20], "RGB")


def icc_to_srgb(image: Image.Image, profile: bytes) -> Pixels:
    if profile and (transform := icc_transform(profile, image.mode)):
        image = transform.apply(image)
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


@functools.lru_cache(maxsize=64)
def icc_transform(profile: bytes, mode: str) -> Any:
    """Prepare the conversion to sRGB. None if the profile changes nothing, or a viewer would ignore it as faulty."""
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except (ImageCms.PyCMSError, OSError, ValueError):
        return None
    # By what it does, not by its name: there are dozens of sRGB profiles, and some called sRGB are linear.
    bands = Image.getmodebands(mode)
    levels = np.indices((6,) * bands, np.uint8).reshape(bands, -1).T * np.uint8(51)
    colours = Image.frombytes(mode, (len(levels), 1), levels.tobytes())
    change = np.asarray(transform.apply(colours), np.int16) - np.asarray(colours.convert("RGB"))
    return transform if np.abs(change).max() > 1 else None
