"""Carries out a sample's item plans: decodes, and writes what the store keeps into scratch."""

import functools
import io
import itertools
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchweave.embed.patches import patchify
from patchweave.embed.projector import Projector
from patchweave.errors import SampleError
from patchweave.media.canvas import Pixels, canvas_for
from patchweave.media.items import Probe, decode
from patchweave.plan.profile import ItemPlan
from patchweave.run.job import BuildJob
from patchweave.run.prepare import LostItem
from patchweave.shards.schema import Payload
from patchweave.shards.scratch import Scratch
from patchweave.sources.blobs import open_blob

Item = tuple[Probe, ItemPlan]

_FRAMES_WORTH_A_THREAD = 150
_STRETCHES_A_THREAD = 12
_PIXELS_FOR_ALL_THREADS = 20_000_000  # each thread has a decoder, with its reference frames


class PayloadMaker:
    def __init__(self, job: BuildJob) -> None:
        self.scratch = Scratch(job.root)
        self._job, self._patching = job, job.profile.patching

    @functools.cached_property
    def _projector(self) -> Projector:
        assert self._job.embedding
        return Projector(self._job.embedding, self._patching)

    def room_needed(self, item: Item) -> int:
        probe, plan = item
        if self._job.options.store != "encoded":
            return plan.steps * self._step_bytes(plan)
        # Lossless coding can make noise a little larger.
        return probe.media.blobs[0].size if plan.kind == "image" else plan.frames * (2 * self._step_bytes(plan) + 1024)

    def memory_needed(self, item: Item) -> int:
        """For an image's pixels and its payload together."""
        shape = item[1].shape
        return self.room_needed(item) + shape.rows * shape.columns * 3 * self._patching.patch**2

    def image_pixels(self, item: Item) -> Pixels:
        """The first half of `make` for one image. Raises LostItem."""
        (pixels,) = self._frames(item, item[1].frame_indices)
        return pixels

    def image_payload(self, plan: ItemPlan, pixels: Pixels) -> Payload:
        """The second half, in memory."""
        return Payload(self._step([pixels], plan).reshape(-1).view(np.uint8))

    def make(self, items: Sequence[Item], threads: int) -> list[Payload]:
        """Inside `scratch.holding`. Raises LostItem."""
        offsets = [0, *itertools.accumulate(map(self.room_needed, items))]
        if self._job.options.store == "encoded":
            all_ends = list(map(self._write_files, items, offsets))
            return [
                self.scratch.payload(offset, ends[-1], ends) for offset, ends in zip(offsets, all_ends, strict=False)
            ]
        threads = _useful_threads(items, threads)
        total_steps = sum(plan.steps for _, plan in items)
        stretch = math.ceil(total_steps / (threads * _STRETCHES_A_THREAD)) if threads > 1 else total_steps
        work = [
            (item, offset, range(first, min(item[1].steps, first + stretch)))
            for item, offset in zip(items, offsets, strict=False)
            for first in range(0, item[1].steps, stretch)
        ]
        if threads == 1:
            for arguments in work:
                self._write_steps(*arguments)
        else:
            with ThreadPoolExecutor(threads) as executor:
                list(executor.map(self._write_steps, *zip(*work, strict=True)))
        return [self.scratch.payload(start, stop - start, []) for start, stop in itertools.pairwise(offsets)]

    def _step_bytes(self, plan: ItemPlan) -> int:
        is_tokens = self._job.options.store == "tokens"
        row_bytes = 2 * self._job.description.width if is_tokens else self._patching.patch_length
        return plan.shape.rows * plan.shape.columns * row_bytes

    def _frames(self, item: Item, indices: Sequence[int]) -> Iterator[Pixels]:
        probe, plan = item
        assert plan.shape.placement
        canvas = canvas_for(self._patching, plan.shape.rows, plan.shape.columns, plan.shape.placement)
        try:
            yield from decode(probe, indices, canvas, self._job.options)
        except SampleError as error:
            raise LostItem(probe.media, error) from None

    def _write_steps(self, item: Item, offset: int, steps: range) -> None:
        plan, temporal = item[1], self._patching.temporal
        frames = self._frames(item, plan.frame_indices[steps.start * temporal : steps.stop * temporal])
        for step, group in enumerate(iter(lambda: list(itertools.islice(frames, temporal)), []), steps.start):
            self.scratch.write(offset + step * self._step_bytes(plan), self._step(group, plan))

    def _step(self, frames: Sequence[Pixels], plan: ItemPlan) -> NDArray[Any]:
        if self._job.options.store != "tokens":
            return patchify(frames, self._patching, self._patching.order)
        patches = patchify(frames, self._patching, "channels-last")
        return self._projector.project(patches, plan.shape.rows, plan.shape.columns)

    def _write_files(self, item: Item, offset: int) -> list[int]:
        probe, plan = item
        ends = [0]
        # An image is decoded too, so that a damaged one is rejected now and not met in training.
        for frame in self._frames(item, plan.frame_indices):
            data = _lossless(frame) if plan.kind == "video" else _source_bytes(probe)
            self.scratch.write(offset + ends[-1], np.frombuffer(data, np.uint8))
            ends.append(ends[-1] + len(data))
        return ends[1:]


def _useful_threads(items: Sequence[Item], allowed: int) -> int:
    """Threads start at keyframes, so they help only with videos that have enough of those."""
    videos = [(probe.video, plan) for probe, plan in items if probe.video and plan.kind == "video"]
    if allowed == 1 or not videos or any(len(video.timeline.keys) < 4 for video, _ in videos):
        return 1
    spanned = sum(plan.frame_indices[-1] - plan.frame_indices[0] for _, plan in videos)
    largest = max(plan.width * plan.height for _, plan in videos)
    return max(1, min(allowed, spanned // _FRAMES_WORTH_A_THREAD, _PIXELS_FOR_ALL_THREADS // largest))


def _lossless(frame: Pixels) -> bytes:
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(frame).save(file, "WEBP", lossless=True, quality=0, method=0)
    return file.getvalue()


def _source_bytes(probe: Probe) -> bytes:
    blob = probe.media.blobs[0]
    with open_blob(blob) as file:
        return file.read(blob.size)
