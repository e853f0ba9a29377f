"""Probes and decodes a media item of any kind. The bytes decide which decoder gets it."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from patchweave import watchdog
from patchweave.config.settings import SourceSettings
from patchweave.errors import SampleError
from patchweave.media import signatures
from patchweave.media.canvas import Canvas, Pixels
from patchweave.media.container import refuse_long
from patchweave.plan.facts import ImageFacts, VideoFacts, steady_video
from patchweave.plan.frames import Sampling
from patchweave.plan.profile import ItemPlan
from patchweave.samples import Blob, Media
from patchweave.sources.blobs import open_blob

# Pillow and PyAV are imported when first needed: most jobs use one of them, and start-up is much of a short job.
if TYPE_CHECKING:
    from patchweave.media.animation import Animation
    from patchweave.media.image_probe import ImageHeader
    from patchweave.media.video_probe import Video

_FRAMES_WORTH_A_THREAD = 150
_PIXELS_FOR_ALL_THREADS = 20_000_000  # each thread has a decoder, with its reference frames


@dataclass(frozen=True, slots=True)
class Probe:
    """The facts for the planner, and whichever decoder's notes apply. A list of frames needs none."""

    media: Media
    facts: ImageFacts | VideoFacts
    image: "ImageHeader | None" = None
    animation: "Animation | None" = None
    video: "Video | None" = None


def probe(media: Media, limits: SourceSettings, samplings: Sequence[Sampling] = ()) -> Probe:
    if media.frame_rate is not None:
        return _probe_frames(media, media.frame_rate, limits)
    blob = media.blobs[0]
    with _naming(blob), open_blob(blob) as file:
        head = file.read(signatures.HEAD_BYTES)
        file.seek(0)
        if signatures.is_video(head) or (media.kind == "video" and not signatures.is_picture(head)):
            from patchweave.media.video_probe import probe_video

            _refuse_size(blob, "max_video_bytes", limits)
            video = probe_video(file, blob.size, media, limits, samplings)
            still = ImageFacts(video.facts.width, video.facts.height)
            return Probe(media, video.facts if media.kind == "video" else still, video=video)
        _refuse_size(blob, "max_image_bytes", limits)
        if media.kind == "video":
            from patchweave.media.animation import probe_animation

            animation = probe_animation(file, limits)
            return Probe(media, animation.facts, animation=animation)

        from patchweave.media.image_probe import probe_image

        header = probe_image(file, limits.max_image_pixels)
        return Probe(media, header.facts, image=header)


def decode(
    item: Probe, indices: Sequence[int], canvases: Sequence[Canvas], limits: SourceSettings
) -> Iterator[list[Pixels]]:
    """Yield each planned frame, drawn on every canvas."""
    return map(list, zip(*(_decode(item, indices, canvas, limits) for canvas in canvases), strict=True))


def useful_threads(item: Probe, plan: ItemPlan, allowed: int) -> int:
    """Return how many threads should decode an item. They start at keyframes, so a video needs enough of those."""
    if not item.video or plan.kind != "video" or len(item.video.timeline.keys) < 4:
        return 1
    by_length = (plan.frame_indices[-1] - plan.frame_indices[0]) // _FRAMES_WORTH_A_THREAD
    return max(1, min(allowed, by_length, _PIXELS_FOR_ALL_THREADS // (plan.width * plan.height)))


def _decode(item: Probe, indices: Sequence[int], canvas: Canvas, limits: SourceSettings) -> Iterator[Pixels]:
    if item.media.frame_rate is not None:
        for index in indices:
            yield from _decode(_probe_frame(item.media.blobs[index], limits), (0,), canvas, limits)
        return
    blob = item.media.blobs[0]
    with _naming(blob), open_blob(blob) as file:
        if item.image:
            from patchweave.media.image_decode import decode_image

            frames = iter([decode_image(file, item.image, canvas)])
        elif item.animation:
            from patchweave.media.animation import decode_animation

            frames = decode_animation(file, item.animation, indices, canvas)
        else:
            from patchweave.media.video_decode import decode_video

            assert item.video
            frames = decode_video(file, item.video, indices, canvas, limits.max_video_pixels)
        for frame in frames:
            watchdog.progress()
            yield frame


def _probe_frames(media: Media, frame_rate: float, limits: SourceSettings) -> Probe:
    if not frame_rate:
        raise SampleError("damaged", f"{media.name}: frame_rate must be above 0")
    refuse_long(len(media.blobs), len(media.blobs) / frame_rate, limits)
    for blob in media.blobs:
        if blob.problem:
            raise SampleError(*blob.problem.at(blob.name))
    first = _probe_frame(media.blobs[0], limits).facts
    return Probe(media, steady_video(first.width, first.height, len(media.blobs), frame_rate))


def _probe_frame(blob: Blob, limits: SourceSettings) -> Probe:
    return probe(Media("image", blob.name, (blob,)), limits)


def _refuse_size(blob: Blob, limit_name: str, limits: SourceSettings) -> None:
    if blob.size > getattr(limits, limit_name):
        raise SampleError("damaged", f"{blob.size:,} bytes is past {limit_name} ({getattr(limits, limit_name):,})")


@contextlib.contextmanager
def _naming(blob: Blob) -> Iterator[None]:
    try:
        yield
    except SampleError as error:
        raise SampleError(*error.rejection.at(blob.name)) from None
