"""Decodes planned frames and as little else as possible, and accepts no frame but the planned one."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import IO, Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from patchweave.errors import SampleError
from patchweave.media import colour
from patchweave.media.canvas import Box, Canvas, Orientation, Pixels, Size
from patchweave.media.drawing import draw, refuse_thin
from patchweave.media.video import container as containers
from patchweave.media.video.probe import Video
from patchweave.media.video.timeline import Timeline
from patchweave.plan.profile import Filter

_FILTERS = {"nearest": "POINT", "bilinear": "BILINEAR", "bicubic": "BICUBIC", "lanczos": "LANCZOS", "box": "AREA"}
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
_FROM_THE_START = 2**62


class _Missed(Exception):
    """The planned frame did not come, or came from damaged data."""


def decode_video(
    video: Video, file: IO[bytes], indices: Sequence[int], canvases: Sequence[Canvas]
) -> Iterator[list[Pixels]]:
    """Yield those frames. Seeks can mislead, so a miss starts again a keyframe earlier, and then from the start."""
    scaler = VideoReformatter()
    done = 0
    for extra_keys in (0, 1, _FROM_THE_START):
        with containers.open_container(file, video.max_pixels) as container, contextlib.suppress(_Missed):
            stream = container.streams[video.stream_index]
            decoder = _Decoder(containers.limited(_codec_for(stream), video.max_pixels))
            find = _by_count if video.timeline.counted else _by_time
            for frame in find(container, stream, decoder, video.timeline, indices[done:], extra_keys):
                yield draw(
                    canvases, video.size, functools.partial(_scale, _over_white(frame), scaler, video.orientation)
                )
                done += 1
            return
    seconds = float(int(video.facts.ticks[indices[done]]) * video.facts.tick_seconds)
    raise SampleError("damaged", f"the video is damaged or truncated: its frame at {seconds:.2f} s cannot be decoded")


def _codec_for(stream: Any) -> Any:
    """WebM carries transparency as a second picture beside each packet, which only libvpx reads."""
    has_alpha = any(key.lower() == "alpha_mode" and value == "1" for key, value in stream.metadata.items())
    name = _ALPHA_DECODERS.get(stream.codec_context.name)
    return av.CodecContext.create(name, "r") if has_alpha and name else stream.codec_context


class _Decoder:
    """Tells sound frames from those that FFmpeg patched up, or built on one that it patched up."""

    def __init__(self, context: Any) -> None:
        self.context = context
        self._damaged = False

    def restart(self) -> None:
        if self.context.is_open:
            self.context.flush_buffers()
        self._damaged = False

    def decode(self, packet: Any, forgive: bool = False) -> Iterator[tuple[Any, bool]]:
        """Yield frames, and whether each is sound. None drains. Leading frames lack references: `forgive` those."""
        try:
            frames = self.context.decode(packet)
        except av.FFmpegError:
            self._damaged |= not forgive
            return
        for frame in frames:
            self._damaged = frame.is_corrupt or (self._damaged and not frame.key_frame)
            yield frame, not self._damaged


def _can_skip_unreferenced(context: Any) -> bool:
    if context.name == "hevc":
        # With temporal layers, a picture that is marked unreferenced may still serve a higher layer.
        record = context.extradata or b""
        return len(record) > 22 and record[0] == 1 and record[21] >> 3 & 7 == 1
    return context.name in ("h264", "mpeg1video", "mpeg2video", "mpeg4")


def _by_time(
    container: Any, stream: Any, decoder: _Decoder, timeline: Timeline, indices: Sequence[int], extra_keys: int
) -> Iterator[Any]:
    wanted = timeline.times[list(indices)]
    first_keys = np.maximum(np.searchsorted(timeline.keys, wanted, side="right") - 1 - extra_keys, 0)
    unsent: dict[int | None, int] = dict(zip(wanted.tolist(), timeline.keys[first_keys].tolist(), strict=True))
    queue: list[int] = wanted[::-1].tolist()
    skips = extra_keys != _FROM_THE_START and _can_skip_unreferenced(decoder.context)
    packets = containers.packets_of(container, stream)
    passed = int(timeline.keys[0]) - 1  # the latest keyframe that has been read
    while queue:
        start = unsent[queue[-1]]
        key_packet, packets = _from_key(container, stream, packets, timeline, passed, start)
        decoder.restart()
        next_unsent = len(queue) - 1
        for packet in itertools.chain([key_packet], packets, [None]):
            pts = None if packet is None else packet.pts
            if packet is not None and pts is not None and packet.is_keyframe:
                passed = max(passed, pts)
            is_wanted = unsent.pop(pts, None) is not None
            if skips:
                decoder.context.skip_frame = "DEFAULT" if is_wanted else "NONREF"
            frames = list(decoder.decode(packet, forgive=pts is not None and pts < start))
            while next_unsent >= 0 and (next_unsent >= len(queue) or queue[next_unsent] not in unsent):
                next_unsent -= 1
            # Once the next wanted frame hangs from a later keyframe, nothing more of this stretch is needed.
            finished = next_unsent < 0 or unsent[queue[next_unsent]] > passed
            if finished and packet is not None:
                frames += decoder.decode(None)
            for frame, is_sound in frames:
                if queue and frame.pts is not None and frame.pts >= queue[-1]:
                    if frame.pts != queue.pop() or not is_sound:
                        raise _Missed
                    yield frame
            if finished:
                break
        if queue and (packet is None or queue[-1] not in unsent):
            raise _Missed


def _from_key(
    container: Any, stream: Any, packets: Iterator[Any], timeline: Timeline, passed: int, key: int
) -> tuple[Any, Iterator[Any]]:
    """Return that keyframe's packet and those after it, by reading on if it is the next one or else by seeking."""
    number = int(np.searchsorted(timeline.keys, key))
    is_next = number == 0 or timeline.keys[number - 1] <= passed
    # A transport stream seeks by decoding time and lands late, so aim earlier until it does not.
    for aim in [None] if is_next else timeline.keys[max(0, number - 2) : number + 1][::-1].tolist():
        if aim is not None:
            if not containers.seek(container, stream, aim):
                break
            packets = containers.packets_of(container, stream)
        found = next((p for p in packets if p.is_keyframe and p.pts is not None and p.pts >= key), None)
        if found is not None and found.pts == key:
            return found, packets
    raise _Missed


def _by_count(
    container: Any, stream: Any, decoder: _Decoder, timeline: Timeline, indices: Sequence[int], extra_keys: int
) -> Iterator[Any]:
    """Find frames by counting. From a keyframe earlier, the first frame out of key packet k or later is frame k."""
    packets = enumerate(containers.from_first_key(container, stream))
    read = 0

    def frames_from(start: int, anchor: int) -> Iterator[tuple[int, tuple[Any, bool]]]:
        def decoded() -> Iterator[tuple[Any, bool]]:
            nonlocal read
            for number, packet in packets:
                read = number + 1
                if number >= start:
                    packet.pts = number
                    yield from decoder.decode(packet, forgive=number < max(anchor, 3))
            yield from decoder.decode(None)

        decoder.restart()
        return enumerate(itertools.dropwhile(lambda pair: anchor and (pair[0].pts or 0) < anchor, decoded()), anchor)

    frames = None
    for index in indices:
        number = int(np.searchsorted(timeline.keys, index, side="right")) - 1
        start = int(timeline.keys[max(0, number - 1 - extra_keys)])
        if frames is None or start > read:
            frames = frames_from(start, int(timeline.keys[number]) if start else 0)
        frame, is_sound = next((pair for count, pair in frames if count == index), (None, False))
        if not is_sound:
            raise _Missed
        yield frame


def _over_white(frame: Any) -> Any:
    """Flatten transparency before scaling, or the colours that it hides would bleed into the edges."""
    if not any(component.is_alpha for component in frame.format.components):
        return frame
    pixels = _reformat(VideoReformatter(), frame, (frame.width, frame.height), "rgba", "bilinear")
    darkness = ((255 - pixels[..., :3]).astype(np.uint16) * pixels[..., 3:] + 127) // 255
    return av.VideoFrame.from_ndarray((255 - darkness).astype(np.uint8), "rgb24")


def _scale(frame: Any, scaler: VideoReformatter, turn: Orientation, size: Size, filter: Filter, box: Box) -> Pixels:
    """Scale and convert in one pass, by the frame's own matrix and range, whatever size the frame has."""
    if box != (0, 0, *size):
        refuse_thin(size)
    tags = (int(frame.color_trc), int(frame.color_primaries))
    if colour.needs_conversion(*tags):
        pixels = colour.to_srgb(_reformat(scaler, frame, turn.sides(*size), "rgb48le", filter), *tags)
    else:
        pixels = _reformat(scaler, frame, turn.sides(*size), "rgb24", filter)
    return turn.apply(pixels)[box[1] : box[3], box[0] : box[2]]


def _reformat(scaler: VideoReformatter, frame: Any, size: Size, layout: str, filter: Filter) -> Any:
    try:
        return scaler.reformat(frame, *size, layout, interpolation=_FILTERS[filter], threads=1).to_ndarray()
    except av.FFmpegError as error:
        raise SampleError("unsupported", f"its frames cannot be scaled ({error.strerror})") from None
