"""Loads a picture of any depth and transparency as 8 bits over white."""

from typing import Any

import numpy as np
from PIL import Image

from patchweave.media.image.calls import call_decoder
from patchweave.media.image.levels import to_8_bits


def load_opaque(image: Image.Image) -> Image.Image:
    """Return the image's current frame in mode L, RGB or CMYK."""
    key = _colour_key(image)
    call_decoder(image.load)
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        grey = to_8_bits(values)
        return Image.fromarray(grey if key is None else np.where(values == key, np.uint8(255), grey))
    if key is not None:
        image.info["transparency"] = key
    if call_decoder(getattr, image, "has_transparency_data"):
        layer = image if image.mode == "RGBA" else call_decoder(image.convert, "RGBA")
        white = Image.new("RGB", image.size, "white")
        white.paste(layer, mask=layer)
        return white.convert("L") if image.mode in ("1", "L", "LA") else white
    return image if image.mode in ("L", "RGB", "CMYK") else call_decoder(image.convert, "RGB")


def _colour_key(image: Any) -> Any:
    """Return the colour that stands for transparent, in 8 bits. Before 13.1, Pillow scales only a PNG's pixels."""
    key = image.info.get("transparency")
    packing = image.tile[0].args if key is not None and image.format == "PNG" and image.tile else None
    if packing == "RGB;16B":
        return tuple(value >> 8 for value in key)
    step = {"L;2": 85, "L;4": 17}.get(packing or "")
    return key * step if step and key * step <= 255 else key
