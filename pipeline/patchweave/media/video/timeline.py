"""When each frame of a video is shown. Headers' own counts are often wrong, so this reads the index or the packets."""

import array
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from operator import attrgetter
from typing import Any

import numpy as np

from patchweave.config.settings import SourceSettings
from patchweave.errors import SampleError
from patchweave.media.limits import refuse_long
from patchweave.media.video.container import is_matroska, packets_of, seek
from patchweave.media.video.mp4 import Track
from patchweave.plan.facts import Integers

NO_TIME = -(2**63)
_REORDER_PACKETS = 17  # H.264 and HEVC show a frame at most 16 packets late
_INDEX_CHUNK = 4096
_VOP_START = b"\0\0\1\xb6"


class NeedsEveryPacket(Exception):
    """Reading only around the wanted times does not give a true timeline."""


@dataclass(frozen=True, slots=True, eq=False)
class Timeline:
    """Times are the stream's own. Frames are found by time, or by counting where `counted` is set."""

    times: Integers  # of the frames shown, ascending
    end: int
    keys: Integers  # ascending times of keyframes; if counted, their numbers among the packets from the first
    counted: bool = False


@dataclass(frozen=True, slots=True, eq=False)
class Packets:
    """The times and flags of a stream's packets, in decoding order from the first keyframe on."""

    pts: Integers
    dts: Integers
    durations: Integers
    is_key: Any
    is_hidden: Any
    has_empty_frames: bool


def from_index(stream: Any, track: Track, first: Any, file_size: int, is_fragmented: bool) -> Timeline | None:
    """Make an MP4's timeline without reading packets. None where fragments or an edit list are in the way."""
    entries = stream.index_entries
    count = len(entries)
    if count and entries[count - 1].pos + entries[count - 1].size > file_size:
        there = sum(entry.pos + entry.size <= file_size for entry in entries)
        raise SampleError(
            "damaged", f"the video is truncated: its header promises {count:,} frames, and {there:,} are there"
        )
    runs, offsets = track.offset_runs.T
    if is_fragmented or not count or first is None or first.pts is None or first.pos != entries[0].pos:
        return None
    if len(runs) and (count != track.sample_count or runs.min() < 0 or runs.sum() != count):
        return None
    times, flags, sizes = table = np.empty((3, count), np.int64)
    remaining = iter(entries)
    for start in range(0, count, _INDEX_CHUNK):
        chunk = list(itertools.islice(remaining, _INDEX_CHUNK))
        for column, name in zip(table, ("timestamp", "flags", "size"), strict=True):
            column[start : start + len(chunk)] = np.fromiter(map(attrgetter(name), chunk), np.int64, len(chunk))
    pts = times + (np.repeat(offsets, runs) if len(runs) else 0)
    pts += first.pts - pts[0]
    return _timed(pts, flags & 1 != 0, (flags & 2 != 0) | (sizes == 0), stream.duration, 0)


def read_packets(packets: Iterable[Any], stream: Any, limits: SourceSettings) -> Packets:
    codec, hides_untimed = stream.codec_context.name, is_matroska(stream.container)
    columns = array.array("q")
    previous, has_empty_frames = None, False
    for packet in itertools.dropwhile(lambda packet: not packet.is_keyframe, packets):
        pts, dts = packet.pts, packet.dts
        # VP8 carries references that are never shown as packets of their own.
        hidden = packet.is_discard or (codec == "vp8" and not memoryview(packet)[0] & 0x10)
        hidden |= pts is None and hides_untimed  # Matroska cannot give a time before its start
        times = (NO_TIME if pts is None else pts, NO_TIME if dts is None else dts, packet.duration or 0)
        columns.extend((*times, packet.is_keyframe, hidden))
        if codec == "mpeg4" and packet.size <= 8:
            # A placeholder for a frame packed into the packet before, or else a frame that was never coded.
            has_empty_frames |= previous is None or bytes(previous).count(_VOP_START) < 2
        previous = packet
        if len(columns) > 5 * limits.max_video_frames:
            refuse_long(len(columns), 0, limits)
    pts, dts, durations, is_key, hidden = np.frombuffer(columns, np.int64).reshape(-1, 5).T
    return Packets(pts, dts, durations, is_key != 0, hidden != 0, has_empty_frames)


def from_packets(packets: Packets, stream: Any, times_are_true: bool) -> Timeline:
    if not len(packets.pts):
        raise SampleError("damaged", "it has no frame that can be decoded")
    if times_are_true and packets.pts[packets.is_key | ~packets.is_hidden].min() > NO_TIME:
        last_duration = int(packets.durations[packets.pts.argmax()])
        timeline = _timed(packets.pts, packets.is_key, packets.is_hidden, None, last_duration)
        # Joined recordings restart their clocks, which shows as keyframes out of order.
        if timeline is not None and np.array_equal(timeline.keys, packets.pts[packets.is_key]):
            return timeline
    shown = ~packets.is_hidden
    # AVI has no presentation times: its k-th frame on screen takes the k-th packet's slot.
    stamps = packets.dts if stream.container.format.name == "avi" else packets.pts
    keys = np.flatnonzero(packets.is_key) if shown.all() else np.zeros(1, np.int64)
    return _counted(stamps[shown], stream, keys)


def from_frames(frames: Iterable[Any], stream: Any) -> Timeline:
    """Make the timeline from decoded frames, for streams whose packets are not one to a frame."""
    stamps = np.fromiter((NO_TIME if frame.pts is None else frame.pts for frame in frames), np.int64)
    return _counted(stamps, stream, np.zeros(1, np.int64))


def packets_near(container: Any, stream: Any, ranges: Sequence[tuple[int, int]]) -> Iterator[Any]:
    """Yield, for each range of times, the packets from the keyframe before it to past its end."""
    seen: set[int] = set()
    for start, stop in ranges:
        if not seek(container, stream, start):
            raise NeedsEveryPacket
        left = _REORDER_PACKETS
        for position, packet in enumerate(packets_of(container, stream)):
            if packet.pts is None or (position == 0 and (packet.pts > start or not packet.is_keyframe)):
                raise NeedsEveryPacket
            if packet.pts not in seen:
                seen.add(packet.pts)
                yield packet
            left -= packet.pts > stop or left < _REORDER_PACKETS
            if not left:
                break


def _timed(pts: Integers, is_key: Any, is_hidden: Any, duration: int | None, last_duration: int) -> Timeline | None:
    if not is_key.any():
        return None
    first_key = int(is_key.argmax())
    # Frames that follow the first keyframe but are shown before it need a picture that the file does not have.
    times = np.sort(pts[first_key:][~is_hidden[first_key:] & (pts[first_key:] >= pts[first_key])])
    gaps = np.diff(times)
    if not len(times) or (gaps == 0).any():
        return None
    if duration and not first_key and times[0] + duration > times[-1]:
        end = times[0] + duration
    else:
        end = times[-1] + (last_duration or _typical(gaps))
    return Timeline(times, int(end), np.sort(pts[is_key]))


def _counted(stamps: Integers, stream: Any, keys: Integers) -> Timeline:
    if not len(stamps):
        raise SampleError("damaged", "it has no frame that can be decoded")
    times = np.sort(stamps)
    nominal = 1 / ((stream.guessed_rate or stream.average_rate or Fraction(25)) * stream.time_base)
    restarts = times[0] > NO_TIME and (np.maximum.accumulate(stamps) - stamps).max() > _REORDER_PACKETS * nominal
    if times[0] == NO_TIME or restarts or (np.diff(times) == 0).any():
        times = (np.arange(len(times)) * max(1, float(nominal))).round().astype(np.int64)
    step = _typical(np.diff(times)) if len(times) > 1 else max(1, round(nominal))
    return Timeline(times, int(times[-1]) + step, keys, counted=True)


def _typical(gaps: Integers) -> int:
    return int(np.sort(gaps)[len(gaps) // 2]) if len(gaps) else 1
