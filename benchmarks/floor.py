"""Library calls alone, on every core, with nothing written: floor.py RACE decode|all SOURCE

`decode` only decodes: whole images, the reference frames of a clip up to its last whole second, eight keyframes for
`snap`, and headers for `count`. `all` also resizes, patchifies and, except for Qwen, projects.
"""

import functools
import io
import multiprocessing
import os
import sys
import tarfile
from pathlib import Path

import av
import cykooz_resizer as simd
import kornia_rs
import numpy as np
import simplejpeg
from PIL import Image

import patchweave
from patchweave.embed.patches import patchify
from patchweave.embed.projector import Projector
from patchweave.embed.weights import read_embedding
from patchweave.executors.tasks import prepare_worker

RACE, KIND, SOURCE = sys.argv[1:]
PROFILE = patchweave.profile("qwen2-vl" if RACE == "qwen" else "vit-b16")


def decode_jpeg(data):
    height, width, *_ = simplejpeg.decode_jpeg_header(data)
    scale = next((scale for scale in (8, 4, 2) if min(width, height) >= 448 * scale), 1)
    return simplejpeg.decode_jpeg(data, min_width=-(-width // scale), min_height=-(-height // scale))


def decode_image(data):
    if RACE == "png":
        return kornia_rs.io.decode_image_png_u8(data, Image.open(io.BytesIO(data)).size[::-1], "rgb")
    return np.asarray(Image.open(io.BytesIO(data))) if RACE == "webp" else decode_jpeg(data)


def images(path):
    if RACE == "tars":
        with tarfile.open(path) as archive:
            yield from (decode_image(archive.extractfile(m).read()) for m in archive if m.name.endswith(".jpg"))
    else:
        yield decode_image(path.read_bytes())


def frames(path):
    with av.open(path, options={"codec_whitelist": "none"}) as container:
        stream = container.streams.video[0]
        decoder = stream.codec_context
        decoder.thread_count, decoder.skip_frame = 1, "NONREF"
        if RACE == "snap":
            for index in range(8):
                container.seek(stream.duration * index // 8, stream=stream)
                yield from decoder.decode(next(container.demux(stream))) + decoder.decode(None)
        elif RACE == "clips":
            decoded = container.decode(stream)
            for second in range(int(stream.duration * stream.time_base - 1e-3) + 1):
                if frame := next((frame for frame in decoded if frame.time >= second), None):
                    yield frame


def resized(pixels):
    height, width, _ = pixels.shape
    place = PROFILE.image(width=width, height=height).shape.placement
    small = simd.ImageData(place.width, place.height, simd.PixelType.U8x3)
    algorithm = simd.ResizeAlg.convolution(simd.FilterType.catmull_rom if RACE == "qwen" else simd.FilterType.bilinear)
    whole = simd.ImageData(width, height, simd.PixelType.U8x3, pixels.tobytes())
    simd.Resizer().resize(whole, small, simd.ResizeOptions(algorithm))
    return np.frombuffer(small.get_buffer(), np.uint8).reshape(place.height, place.width, 3)


@functools.cache
def projector():
    return Projector(read_embedding(PROFILE.weights, PROFILE.patching), PROFILE.patching)


def work(paths):
    prepare_worker(())
    scaler = av.video.reformatter.VideoReformatter()
    for path in paths:
        is_video = path.suffix == ".mp4"
        for picture in frames(path) if is_video else images(path):
            if KIND == "decode":
                continue
            small = (
                scaler.reformat(picture, 224, 224, "rgb24", threads=1).to_ndarray() if is_video else resized(picture)
            )
            if RACE == "qwen":
                patchify([small], PROFILE.patching, PROFILE.patching.order)
            else:
                projector().project(patchify([small], PROFILE.patching, "channels-last"), 14, 14)


if __name__ == "__main__":
    cores = len(os.sched_getaffinity(0))
    # By size, so that dealing them out in turn gives every core the same work.
    files = sorted(Path(SOURCE).iterdir(), key=lambda path: path.stat().st_size)
    with multiprocessing.get_context("fork").Pool(cores) as pool:
        pool.map(work, [files[first::cores] for first in range(cores)])
