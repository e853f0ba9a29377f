"""Library calls alone, on every core, with nothing written: floor.py decode|all SOURCE MODEL [FPS]

`decode` only decodes. `all` also resizes, patchifies and, for a model with a patch embedding, projects.
"""

import itertools
import multiprocessing
import os
import sys
from pathlib import Path

import av
import numpy as np
import simplejpeg
from msgspec.structs import replace

import patchweave
from patchweave.embed.patches import patchify
from patchweave.embed.projector import Projector
from patchweave.embed.weights import read_embedding
from patchweave.executors.tasks import prepare_worker
from patchweave.media.resize import Resizable

KIND, SOURCE, MODEL, *FPS = sys.argv[1:]
PROFILE = patchweave.profile(MODEL, **({"fps": float(FPS[0])} if FPS else {}))
PROJECTS = KIND == "all" and not PROFILE.checkpoint
SCALER = av.video.reformatter.VideoReformatter()


def size_of(plan):
    placement = plan.shape.views[0].placement
    return placement.width, placement.height


def photo(path):
    data = path.read_bytes()
    height, width, *_ = simplejpeg.decode_jpeg_header(data)
    size = size_of(PROFILE.image(width=width, height=height))
    scale = next((scale for scale in (8, 4, 2) if min(width / size[0], height / size[1]) >= 2 * scale), 1)
    pixels = simplejpeg.decode_jpeg(data, min_width=-(-width // scale), min_height=-(-height // scale))
    if KIND == "all":
        yield Resizable.of(pixels).resized(size, PROFILE.filter).pixels()


def wanted_frames(decoder, packets, wanted):
    """Decode the wanted frames, and once each the reference frames between them and their keyframes."""
    starts = [number for number, packet in enumerate(packets) if packet.is_keyframe]
    for start, stop in itertools.pairwise([*starts, len(packets)]):
        if needed := [number for number in range(start, stop) if packets[number].pts in wanted]:
            for packet in (*packets[start : needed[-1] + 1], None):
                decoder.skip_frame = "DEFAULT" if packet is None or packet.pts in wanted else "NONREF"
                yield from (frame for frame in decoder.decode(packet) if frame.pts in wanted)
            decoder.flush_buffers()


def clip(path):
    with av.open(path, options={"codec_whitelist": "none"}) as container:  # or opening it would decode frames
        stream = container.streams.video[0]
        packets = [packet for packet in container.demux(stream) if packet.size]
        times = sorted(packet.pts for packet in packets if not packet.is_discard)
        rate = float(stream.average_rate)
        plan = PROFILE.video(width=stream.width, height=stream.height, frame_count=len(times), frame_rate=rate)
        stream.codec_context.thread_count = 1
        for frame in wanted_frames(stream.codec_context, packets, {times[index] for index in plan.frame_indices}):
            if KIND == "all":
                scaled = SCALER.reformat(
                    frame, *size_of(plan), "rgb24", interpolation=PROFILE.filter.upper(), threads=1
                )
                yield scaled.to_ndarray()


def work(paths):
    prepare_worker(())
    patching = PROFILE.patching
    projector = PROJECTS and Projector(read_embedding(PROFILE.weights, patching), patching)
    for path in paths:
        pictures = clip(path) if path.suffix == ".mp4" else photo(path)
        while step := list(itertools.islice(pictures, patching.temporal)):
            if projector:
                grid = np.array(step[0].shape[:2]) // patching.patch
                projector.project(patchify(step, patching, "channels-last"), *grid.tolist())
            else:
                patchify(step, replace(patching, temporal=len(step)), patching.order)


if __name__ == "__main__":
    cores = len(os.sched_getaffinity(0))
    # By size, so that dealing them out in turn gives every core the same work.
    files = sorted(Path(SOURCE).iterdir(), key=lambda path: path.stat().st_size)
    with multiprocessing.get_context("fork").Pool(cores) as pool:
        pool.map(work, [files[first::cores] for first in range(cores)])
