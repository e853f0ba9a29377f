"""Draws and encodes pictures and clips, and gives each copy of one its own bytes."""

import io
import itertools
import struct
import zlib
from typing import NamedTuple

import av
import numpy as np
from PIL import Image, ImageFilter

FRAME_RATE = 30
_QUICK = {
    "libx264": {"preset": "veryfast", "sc_threshold": "0"},
    "libx265": {"preset": "ultrafast", "x265-params": "log-level=none"},
    "libvpx-vp9": {"deadline": "realtime", "cpu-used": "8", "b": "2M"},
    "libsvtav1": {"preset": "10"},
}


class Encoding(NamedTuple):
    codec: str
    size: tuple[int, int]
    keyframe_interval: int
    seconds: float = 10


def numbered(data, suffix, number):
    """Add a number to a file, in a part that every decoder passes over."""
    mark = b"n\0%014d" % number
    if suffix == ".jpg":
        place = 2
        while data[place + 1] & 0xF0 == 0xE0:  # JFIF and Exif must stay first
            place += 2 + int.from_bytes(data[place + 2 : place + 4], "big")
        return data[:place] + struct.pack(">HH", 0xFFFE, 2 + len(mark)) + mark + data[place:]
    if suffix == ".png":
        chunk = b"tEXt" + mark
        return data[:-12] + struct.pack(">I20sI", len(mark), chunk, zlib.crc32(chunk)) + data[-12:]
    if suffix == ".webp":
        body = data[8:] + struct.pack("<4sI", b"JUNK", len(mark)) + mark
        return struct.pack("<4sI", b"RIFF", len(body)) + body
    return data + struct.pack(">I4s", 8 + len(mark), b"free") + mark


def saved(image, kind, **settings):
    file = io.BytesIO()
    image.save(file, kind, **settings)
    return file.getvalue()


def drawn(seed, size=(500, 400)):
    """Noise at every scale, which compresses about as a photograph does."""
    random = np.random.default_rng(seed)
    layers = (Image.fromarray(random.integers(0, 256, (side, side, 3), np.uint8)) for side in (4, 12, 40, 130, 400))
    pixels = sum(
        np.asarray(layer.resize(size, Image.Resampling.BICUBIC)) * share
        for layer, share in zip(layers, (0.4, 0.25, 0.15, 0.1, 0.1), strict=True)
    )
    return Image.fromarray(pixels.astype(np.uint8)).filter(ImageFilter.SHARPEN)


def enlarged(picture):
    """Make a JPEG of 12 MP. Grain brings a smooth enlargement up to the 3 MB or so of a camera's file."""
    grain = 4 * np.random.default_rng(0).standard_normal((3000, 4000, 1), np.float32)
    pixels = np.asarray(picture.resize((4000, 3000), Image.Resampling.BICUBIC)) + grain
    return saved(Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), "JPEG", quality=92)


def panning(picture):
    wide = np.asarray(picture.resize((1280, 360)))
    return (av.VideoFrame.from_ndarray(wide[:, shift : shift + 640].copy()) for shift in range(640))


def looped(path):
    while True:
        with av.open(path) as container:
            yield from container.decode(video=0)


def picture_of(path):
    """Return a video's codec, and its pixels a frame."""
    with av.open(path) as container:
        stream = container.streams.video[0]
        return stream.codec_context.name, stream.width * stream.height


def encoded(frames, encoding):
    """Make an MP4 of the first frames."""
    file, (width, height) = io.BytesIO(), encoding.size
    with av.open(file, "w", "mp4") as container:
        options = _QUICK[encoding.codec] | {"g": str(encoding.keyframe_interval)}
        stream = container.add_stream(encoding.codec, rate=FRAME_RATE, width=width, height=height, options=options)
        stream.thread_type = "FRAME"  # threads would otherwise cut each frame into slices, which few real files have
        for frame in itertools.islice(frames, round(encoding.seconds * FRAME_RATE)):
            # A new frame, since the encoder would obey a decoded one's picture type and time.
            planes = frame.to_ndarray(width=width, height=height, format="yuv420p")
            container.mux(stream.encode(av.VideoFrame.from_ndarray(planes, "yuv420p")))
        container.mux(stream.encode())
    return file.getvalue()
