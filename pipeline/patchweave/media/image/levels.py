"""Maps the values of integer and floating-point pictures to 8 bits. Such files do not say what white is."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

# The usual whites, each with the least peak at which a picture is taken to use it.
_USUAL_WHITES = {1: 1 / 16, 255: 127, 65_535: 32_767}
_OUTLIERS = 0.001  # the share of values, such as hot pixels, that may lie past black or white
_NO_DATA = 1e30
_SAMPLE_VALUES = 2**20


def to_8_bits(values: NDArray[Any]) -> NDArray[np.uint8]:
    """Scale 16 bits by their full range, and other types by the range that the picture uses. NaN becomes black."""
    black, white = (0.0, 65_535.0) if values.dtype.kind == "u" and values.itemsize == 2 else _range_of(values)
    with np.errstate(over="ignore", invalid="ignore"):
        levels = (values.astype(np.float32) - np.float32(black)) * np.float32(255 / (white - black))
    return np.asarray(np.nan_to_num(levels, copy=False).clip(0, 255).round(), np.uint8)


def _range_of(values: NDArray[Any]) -> tuple[float, float]:
    sample = values.reshape(-1)[:: values.size // _SAMPLE_VALUES | 1].astype(np.float64)
    sample = sample[np.abs(sample) < _NO_DATA]
    if not len(sample):
        return 0, 1
    low, peak = np.quantile(sample, (_OUTLIERS, 1 - _OUTLIERS), method="nearest").tolist()
    if low == peak:  # a few marks on a plain ground are the picture, not outliers
        low, peak = float(sample.min()), float(sample.max())
    black = low if low < -abs(peak) / 8 else 0  # a small undershoot is the ringing of a filter
    white = next((white for white, least in _USUAL_WHITES.items() if least < peak <= white), peak)
    return black, white if white > black else black + 1
