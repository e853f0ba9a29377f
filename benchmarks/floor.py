"""Library calls alone, on every core, with nothing written: floor.py decode|all SOURCE

`decode` only decodes: whole images, or the reference frames of each video up to its last whole second.
`all` also resizes and projects images.
"""

import multiprocessing
import os
import sys
import tarfile
from pathlib import Path

import av
import cykooz_resizer as simd
import numpy as np
import simplejpeg
from PIL import Image

import patchweave
from patchweave.embed.patches import patchify
from patchweave.embed.projector import Projector
from patchweave.embed.weights import seeded_embedding
from patchweave.run.tasks import prepare_worker

PATCHING = patchweave.profile().patching


def decode_jpeg(data):
    height, width, *_ = simplejpeg.decode_jpeg_header(data)
    scale = next((scale for scale in (8, 4, 2) if min(width, height) >= 448 * scale), 1)
    return simplejpeg.decode_jpeg(data, min_width=-(-width // scale), min_height=-(-height // scale))


def pictures(path):
    if path.suffix == ".tar":
        with tarfile.open(path) as archive:
            yield from (decode_jpeg(archive.extractfile(m).read()) for m in archive if m.name.endswith(".jpg"))
    elif path.suffix == ".mp4":
        with av.open(path, options={"codec_whitelist": "none"}) as container:
            stream = container.streams.video[0]
            stream.codec_context.thread_count, stream.codec_context.skip_frame = 1, "NONREF"
            last_second = int(stream.duration * stream.time_base - 1e-3)
            next((frame for frame in container.decode(stream) if frame.time >= last_second), None)
    else:
        yield decode_jpeg(path.read_bytes()) if path.suffix == ".jpg" else np.asarray(Image.open(path))


def work(paths):
    prepare_worker(())
    projector = Projector(seeded_embedding(PATCHING, 768, 0), PATCHING) if sys.argv[1] == "all" else None
    small = simd.ImageData(224, 224, simd.PixelType.U8x3)
    options = simd.ResizeOptions(simd.ResizeAlg.convolution(simd.FilterType.bilinear))
    for pixels in (pixels for path in paths for pixels in pictures(path)):
        if projector:
            whole = simd.ImageData(pixels.shape[1], pixels.shape[0], simd.PixelType.U8x3, pixels.tobytes())
            simd.Resizer().resize(whole, small, options)
            frame = np.frombuffer(small.get_buffer(), np.uint8).reshape(224, 224, 3)
            projector.project(patchify([frame], PATCHING, "channels-last"), 14, 14)


if __name__ == "__main__":
    cores = len(os.sched_getaffinity(0))
    # By size, so that dealing them out in turn gives every core the same work.
    files = sorted(Path(sys.argv[2]).iterdir(), key=lambda path: path.stat().st_size)
    with multiprocessing.get_context("fork").Pool(cores) as pool:
        pool.map(work, [files[first::cores] for first in range(cores)])
