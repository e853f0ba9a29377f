"""A video's displayed size and timeline, at the least cost that its container allows."""

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import IO, Any

import av
import numpy as np

from patchweave.config.settings import SourceSettings
from patchweave.errors import SampleError
from patchweave.media.canvas import Orientation, Size
from patchweave.media.limits import refuse_long, refuse_past
from patchweave.media.signatures import HEAD_BYTES, is_mp4
from patchweave.media.video import container as containers
from patchweave.media.video import timeline as timelines
from patchweave.media.video.mp4 import Matrix, Movie, read_movie
from patchweave.media.video.timeline import NeedsEveryPacket, Timeline
from patchweave.plan import frames as frame_choice
from patchweave.plan.facts import VideoFacts
from patchweave.plan.frames import Sampling
from patchweave.samples import Media

_TRIAL_PACKETS = 8
_SECONDS_WORTH_A_SEEK = 15
_coded_pictures: dict[object, "_Picture"] = {}  # by parameter sets, of which a dataset has few


@dataclass(frozen=True, slots=True)
class Video:
    facts: VideoFacts
    timeline: Timeline
    stream_index: int
    orientation: Orientation
    max_pixels: int  # of a frame, since the size can change mid-stream

    @property
    def size(self) -> Size:
        return self.facts.width, self.facts.height


@dataclass(frozen=True, slots=True)
class _Picture:
    width: int
    height: int
    pixel_aspect: Fraction | None


def probe_video(file: IO[bytes], media: Media, limits: SourceSettings, samplings: Sequence[Sampling]) -> Video:
    """Read a video's facts. A long Matroska file's timeline may hold only the frames that `samplings` need."""
    head, size = file.read(HEAD_BYTES), media.blobs[0].size
    containers.refuse_truncated(head, size)
    movie = read_movie(file, size) if is_mp4(head) else None
    if movie:  # before FFmpeg spends memory on the index
        most = max((track.sample_count for track in movie.tracks.values()), default=0)
        refuse_long(most, 0, limits)
    with containers.open_container(file, limits.max_video_pixels) as container:
        stream = containers.main_stream(container)
        _refuse_large(stream.width, stream.height, limits)
        if _has_true_times(container):  # the others' durations are guesses or placeholders
            declared = stream.duration * stream.time_base if stream.duration else (container.duration or 0) / 1e6
            refuse_long(stream.frames, float(declared), limits)
        timeline: Timeline | None
        if movie and stream.id in movie.tracks:
            picture, matrix, timeline = _read_mp4(container, stream, movie, size, limits)
        else:
            picture, matrix, timeline = _read_stream(container, stream, media, limits, samplings)
        _refuse_large(picture.width, picture.height, limits)
        if timeline is None or (timeline.counted and _has_true_times(container)):  # and yet they made no sense
            timeline = _decoded_timeline(file, stream.index, limits)
        orientation = _orientation(matrix)
        aspect = stream.sample_aspect_ratio or picture.pixel_aspect or 1
        width, height = orientation.sides(round(picture.width * aspect), picture.height)
        if width <= 0 or height <= 0:
            raise SampleError("damaged", "the video's header gives no picture size")
        facts = _facts(timeline, stream, width, height)
        refuse_long(len(facts.ticks), float(facts.duration), limits)
        return Video(facts, timeline, stream.index, orientation, limits.max_video_pixels)


def _refuse_large(width: int, height: int, limits: SourceSettings) -> None:
    refuse_past("max_video_pixels", width * height, f"{width}x{height}", limits)


def _has_true_times(container: Any) -> bool:
    return bool(container.format.name.startswith(("mov", "matroska")))


def _facts(timeline: Timeline, stream: Any, width: int = 1, height: int = 1) -> VideoFacts:
    times = timeline.times
    keys = timeline.keys if timeline.counted else np.searchsorted(times, timeline.keys[timeline.keys >= times[0]])
    has_audio = bool(stream.container.streams.audio)
    end = timeline.end - int(times[0])
    return VideoFacts(width, height, times - times[0], end, stream.time_base, keys[keys < len(times)], has_audio)


def _orientation(matrix: Matrix) -> Orientation:
    a, b, c, d = matrix
    return Orientation(False, a < 0, d < 0) if abs(a) >= abs(b) else Orientation(True, c < 0, b < 0)


def _read_mp4(
    container: Any, stream: Any, movie: Movie, size: int, limits: SourceSettings
) -> tuple[_Picture, Matrix, Timeline]:
    track = movie.tracks[stream.id]
    packets = containers.packets_of(container, stream)
    first = next(packets, None)
    timeline = timelines.from_index(stream, track, first, size, movie.is_fragmented)
    if timeline is None:
        scanned = timelines.read_packets(itertools.chain([first] if first else [], packets), stream, limits)
        timeline = timelines.from_packets(scanned, stream, times_are_true=True)
    return _coded_picture(stream, first, limits), track.matrix, timeline


def _coded_picture(stream: Any, packet: Any, limits: SourceSettings) -> _Picture:
    """Read the codec's own size and pixel shape, which the container need not repeat."""
    header = stream.codec_context
    stated = _Picture(stream.width, stream.height, None)
    if not stream.width:  # FFmpeg does not trust the container about MPEG-2 and MPEG-4
        return _decoded_picture(header, packet, limits.max_video_pixels) or stated
    if header.name not in ("h264", "hevc") or not header.extradata:
        return stated
    key = (header.extradata, stated)
    if key not in _coded_pictures:
        if len(_coded_pictures) > 1000:
            _coded_pictures.clear()
        # The decoder reads the parameter sets, and then gives up for want of room for a frame.
        if (picture := _decoded_picture(header, packet, max_pixels=1)) is None:
            return stated
        _coded_pictures[key] = picture
    return _coded_pictures[key]


def _decoded_picture(header: Any, packet: Any, max_pixels: int) -> _Picture | None:
    decoder: Any = containers.limited(av.CodecContext.create(header.codec), max_pixels)
    decoder.extradata = header.extradata
    with contextlib.suppress(av.FFmpegError):
        decoder.decode(packet)
    return _Picture(decoder.width, decoder.height, decoder.sample_aspect_ratio) if decoder.width else None


def _read_stream(
    container: Any, stream: Any, media: Media, limits: SourceSettings, samplings: Sequence[Sampling]
) -> tuple[_Picture, Matrix, Timeline | None]:
    """Read a container that has no index of frames. The timeline is None if packets are not one to a frame."""
    name = container.format.name
    is_matroska = containers.is_matroska(container)
    decoder = containers.limited(stream.codec_context, limits.max_video_pixels)
    packets = containers.from_first_key(container, stream)
    trial = list(itertools.islice(packets, 1 if is_matroska else _TRIAL_PACKETS))
    frames = list(_decode_all(decoder, trial))
    if not frames:
        raise SampleError("damaged", "its first frame cannot be decoded")
    picture = _Picture(frames[0].width, frames[0].height, decoder.sample_aspect_ratio)
    turn = frames[0].side_data.get("DISPLAYMATRIX")
    a, b, _, c, d = np.frombuffer(bytes(turn), np.int32)[:5].tolist() if turn else (1, 0, 0, 0, 1)
    matrix = (a, b, c, d)

    is_long = (container.duration or 0) / 1e6 > 8 * _SECONDS_WORTH_A_SEEK
    if is_matroska and is_long and samplings and trial[0].pts is not None:
        with contextlib.suppress(NeedsEveryPacket):
            return picture, matrix, _sparse_timeline(container, stream, trial[0].pts, media, limits, samplings)
        if not containers.seek(container, stream, trial[0].pts):
            raise SampleError("damaged", "the video's index is damaged")
        trial, packets = [], containers.from_first_key(container, stream)

    # AVI has no presentation times to reorder by, and a program stream has them only for some frames.
    times_are_true = name != "mpeg" and not (name in ("avi", "asf") and decoder.has_b_frames)
    scanned = timelines.read_packets(itertools.chain(trial, packets), stream, limits)
    timeline = timelines.from_packets(scanned, stream, times_are_true)
    expected = len(trial) if timeline.counted else int(np.isin(scanned.pts[: len(trial)], timeline.times).sum())
    if scanned.has_empty_frames or (not is_matroska and len(frames) != expected):
        return picture, matrix, None
    return picture, matrix, timeline


def _decoded_timeline(file: IO[bytes], stream_index: int, limits: SourceSettings) -> Timeline:
    with containers.open_container(file, limits.max_video_pixels) as container:
        stream = container.streams[stream_index]
        decoder = containers.limited(stream.codec_context, limits.max_video_pixels)
        return timelines.from_frames(_decode_all(decoder, containers.from_first_key(container, stream)), stream)


def _decode_all(decoder: Any, packets: Iterable[Any]) -> Iterator[Any]:
    for packet in itertools.chain(packets, [None]):
        try:
            frames = decoder.decode(packet)
        except av.InvalidDataError:
            continue
        except av.FFmpegError as error:
            raise containers.damaged(error) from None
        yield from frames


def _sparse_timeline(
    container: Any, stream: Any, origin: int, media: Media, limits: SourceSettings, samplings: Sequence[Sampling]
) -> Timeline:
    """Read packets only around the wanted times, since Matroska indexes only keyframes."""

    def scan(ranges: list[tuple[int, int]]) -> Timeline:
        packets = timelines.read_packets(timelines.packets_near(container, stream, sorted(ranges)), stream, limits)
        timeline = timelines.from_packets(packets, stream, times_are_true=True)
        if timeline.counted:
            raise NeedsEveryPacket
        return timeline

    tick = stream.time_base
    declared_end = origin + math.ceil(container.duration / 1e6 / tick)
    ranges = [(origin, origin), (declared_end, 2**62)]
    outline = _facts(scan(ranges), stream)
    span = frame_choice.span_of(outline, media.start, media.end)
    wanted = []
    for sampling in samplings:
        count, interval = frame_choice.instants(sampling, span, tick) or (2**62, Fraction(0))
        if count * (_SECONDS_WORTH_A_SEEK + 2 * sampling.snap_seconds) > outline.duration:
            raise NeedsEveryPacket
        reach = math.ceil(sampling.snap_seconds / tick) + 1
        wanted.append([math.floor((span.start + index * interval) / tick) for index in range(count)])
        ranges += [(origin + max(0, time - reach), origin + time + reach) for time in wanted[-1]]
    timeline = scan(ranges)
    for times in wanted:
        # Two times on one frame make the planner look at that frame's neighbours, which were not all read.
        if len(np.unique(np.searchsorted(timeline.times - origin, times, side="right"))) < len(times):
            raise NeedsEveryPacket
    return timeline
