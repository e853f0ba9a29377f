"""Pixels of a still image, through the quickest decoder that suits and one SIMD resize."""

import functools
import math
import re
from typing import IO, Any

import cykooz_resizer as simd
import kornia_rs
import numpy as np
import simplejpeg
from PIL import Image

from patchweave.errors import SampleError
from patchweave.media import colour
from patchweave.media.canvas import Canvas, Orientation, Pixels
from patchweave.media.image_probe import ImageHeader, open_image
from patchweave.plan.facts import ImageFacts

_FILTERS = {"bilinear": "bilinear", "bicubic": "catmull_rom", "lanczos": "lanczos3", "box": "box"}
_OPAQUE = 0xFF000000  # RGBA as one number. Screenshots have an alpha channel and do not use it.
_MISSING_PIXELS = re.compile(r"(?i)premature end|bad huffman|bad arithmetic|instead of RST")


def decode_image(file: IO[bytes], header: ImageHeader, canvas: Canvas) -> Pixels:
    scale = _jpeg_scale(header, canvas) if header.format == "JPEG" else 1
    if header.plain_mode:  # the quick decoders leave anything odd to Pillow
        full = _decode_jpeg(file.read(), header, scale) if header.format == "JPEG" else _decode_png(file.read(), header)
        if full is not None and full.shape[1::-1] == _decoded_size(header, scale):
            if header.plain_mode == "RGBA" and full.view("<u4").min() < _OPAQUE:
                return render(Image.fromarray(full), header, canvas)
            return _render_array(full, header, canvas, scale)
    with open_image(file, header.facts.width * header.facts.height) as image:
        if scale > 1:
            image.draft(None, (image.width // scale, image.height // scale))
        return render(image, header, canvas, scale)


def render(image: Image.Image, header: ImageHeader, canvas: Canvas, scale: int = 1) -> Pixels:
    """The current frame of an open image, which was decoded at 1/scale of its size."""
    nclx = image.info.get("nclx_profile") or {}
    image = _opaque(image)
    if scale == 1 and header.orientation.sides(*image.size) != (header.facts.width, header.facts.height):
        raise SampleError("damaged", "its pixels do not have the size that its header gives")
    size, options = _resizing(header.facts, header.orientation, canvas, scale)
    small = Image.new(image.mode, size)
    simd.Resizer().resize_pil(image, small, options)
    pixels = _in_srgb(small, header.icc)
    tags = (nclx.get("transfer_characteristics", 0), nclx.get("color_primaries", 0))
    if not header.icc and colour.needs_conversion(*tags):
        pixels = colour.to_srgb(pixels.astype(np.uint16) * 257, *tags)
    return canvas.padded(header.orientation.apply(pixels))


def _decode_jpeg(data: bytes, header: ImageHeader, scale: int) -> Pixels | None:
    """Strict decoding comes first because Pillow paints over missing data."""
    width, height = _decoded_size(header, scale)
    try:
        reduced = {"min_width": width, "min_height": height} if scale > 1 else {}
        # Some cameras leave out the end marker. If pixels are missing too, the decoder still says so.
        whole = data if data.endswith(b"\xff\xd9") else data + b"\xff\xd9"
        return np.asarray(simplejpeg.decode_jpeg(whole, **reduced))
    except (ValueError, MemoryError) as error:
        if _MISSING_PIXELS.search(str(error)):
            raise SampleError("damaged", f"the image is truncated or damaged ({error})") from None
        return None


def _decode_png(data: bytes, header: ImageHeader) -> Pixels | None:
    """This decoder takes under half of Pillow's time."""
    width, height = _decoded_size(header, 1)
    try:
        return np.asarray(kornia_rs.io.decode_image_png_u8(data, (height, width), str(header.plain_mode).lower()))
    except Exception:  # the only type that it raises
        return None


def _decoded_size(header: ImageHeader, scale: int) -> tuple[int, int]:
    return header.orientation.sides(math.ceil(header.facts.width / scale), math.ceil(header.facts.height / scale))


def _render_array(full: Pixels, header: ImageHeader, canvas: Canvas, scale: int) -> Pixels:
    height, width, channels = full.shape
    kind = simd.PixelType[f"U8x{channels}"]
    size, options = _resizing(header.facts, header.orientation, canvas, scale)
    small = simd.ImageData(*size, kind)
    simd.Resizer().resize(simd.ImageData(width, height, kind, full.tobytes()), small, options)
    pixels: Pixels = np.frombuffer(small.get_buffer(), np.uint8).reshape(size[1], size[0], channels)[..., :3]
    mode = "L" if header.icc and header.icc[16:20] == b"GRAY" else "RGB"
    if header.icc and colour.icc_transform(header.icc, mode):
        pixels = _in_srgb(Image.fromarray(pixels).convert(mode), header.icc)
    return canvas.padded(header.orientation.apply(pixels))


def _jpeg_scale(header: ImageHeader, canvas: Canvas) -> int:
    """JPEG decodes at 1/2, 1/4 or 1/8. Down to twice the target that moves pixels by a quarter of a level."""
    spare = min(header.facts.width / canvas.placement.width, header.facts.height / canvas.placement.height) / 2
    return next((scale for scale in (8, 4, 2) if scale <= spare), 1)


@functools.lru_cache(maxsize=1024)
def _resizing(facts: ImageFacts, turn: Orientation, canvas: Canvas, scale: int) -> tuple[tuple[int, int], Any]:
    """The size and source box of the canvas's visible part, in stored orientation: turning fewer pixels is cheaper."""
    place = canvas.placement
    left, top, width, height = canvas.visible
    left = place.width - left - width if turn.flip_x else left
    top = place.height - top - height if turn.flip_y else top
    across, down = (
        _source_range(left, width, place.width, facts.width / scale),
        _source_range(top, height, place.height, facts.height / scale),
    )
    across, down = (down, across) if turn.transpose else (across, down)
    if canvas.filter == "nearest":
        algorithm = simd.ResizeAlg.nearest()
    else:
        algorithm = simd.ResizeAlg.convolution(simd.FilterType[_FILTERS[canvas.filter]])
    box = simd.CropBox(across[0], down[0], across[1], down[1])
    return turn.sides(width, height), simd.ResizeOptions(algorithm, False, box)


def _source_range(start: int, length: int, scaled: int, source: float) -> tuple[float, float]:
    # In binary fractions, so that start plus length cannot round past the edge.
    first, last = (math.floor(edge * source / scaled * 2**20) / 2**20 for edge in (start, start + length))
    return first, last - first


def _opaque(image: Image.Image) -> Image.Image:
    """Loaded, 8 bits deep and over white, in mode L, RGB or CMYK."""
    key = _colour_key(image)
    image.load()
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        peak = 65_535 if image.mode.startswith("I;16") else _float_range(float(np.nanmax(values)))
        grey = np.nan_to_num(values * np.float32(255 / peak)).clip(0, 255).round().astype(np.uint8)
        return Image.fromarray(grey if key is None else np.where(values == key, np.uint8(255), grey))
    if key is not None:
        image.info["transparency"] = key
    if image.has_transparency_data:
        grey_only = image.mode in ("1", "L", "LA")
        layer = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(layer, mask=layer)
        return image.convert("L") if grey_only else image
    return image if image.mode in ("L", "RGB", "CMYK") else image.convert("RGB")


def _float_range(peak: float) -> float:
    """Integer and float TIFFs do not say what white is."""
    return next((limit for limit in (1, 255, 65_535) if peak <= limit), peak)


def _colour_key(image: Any) -> Any:
    """Pillow scales a PNG's pixels to 8 bits, but not the colour that stands for transparent."""
    key = image.info.get("transparency")
    packing = image.tile[0].args if key is not None and image.format == "PNG" and image.tile else None
    if packing == "RGB;16B":
        return tuple(value >> 8 for value in key)
    return key * {"L;2": 85, "L;4": 17}[packing] if packing in ("L;2", "L;4") else key


def _in_srgb(image: Image.Image, icc: bytes | None) -> Pixels:
    if icc and (transform := colour.icc_transform(icc, image.mode)):
        image = transform.apply(image)
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
