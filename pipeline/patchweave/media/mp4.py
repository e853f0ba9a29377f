"""The few facts in an MP4's boxes that PyAV gives only after decoding or reading every packet."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

import numpy as np

from patchweave.errors import SampleError
from patchweave.plan.facts import Integers

Matrix = tuple[float, float, float, float]  # x' = a*x + c*y, y' = b*x + d*y
Box = tuple[int, int]  # where its content starts and stops

_MAX_BOXES = 10**7


@dataclass(frozen=True, slots=True)
class Track:
    is_video: bool
    matrix: Matrix
    sample_count: int
    offset_runs: Integers  # (runs, 2): a number of samples, and their presentation time less decoding time


@dataclass(frozen=True, slots=True)
class Movie:
    tracks: dict[int, Track]  # by track id
    is_fragmented: bool


def read_movie(file: IO[bytes], size: int) -> Movie:
    try:
        moov = None
        for name, (start, stop) in _boxes(file, (0, size)):
            if moov is None and name == b"moov" and stop <= size:
                moov = (start, stop)
                if _find(file, moov, b"mvex") is None:
                    break  # its index will show whether all the data is there
            elif moov and stop > size and name in (b"moof", b"mdat"):
                raise SampleError("the video is truncated: the file ends inside a fragment")
        if moov is None:
            raise SampleError("the video is truncated or was never finished: it has no index (moov box)")
        outer = _matrix(_read(file, _find(file, moov, b"mvhd"), 128), 36, 48)
        traks = [box for name, box in _boxes(file, moov) if name == b"trak"]
        return Movie(dict(_track(file, trak, outer) for trak in traks), _find(file, moov, b"mvex") is not None)
    except (struct.error, IndexError):
        raise SampleError("the video's header is damaged") from None


def _track(file: IO[bytes], trak: Box, outer: Matrix) -> tuple[int, Track]:
    header = _read(file, _find(file, trak, b"tkhd"), 128)
    (track_id,) = struct.unpack_from(">i", header, 20 if header[0] else 12)
    a, b, c, d = (np.reshape(_matrix(header, 40, 52), (2, 2)) @ np.reshape(outer, (2, 2))).flat
    table = _find(file, trak, b"mdia", b"minf", b"stbl")
    sizes = _read(file, table and _find(file, table, b"stsz"), 12)
    offsets = _read(file, table and _find(file, table, b"ctts"), 2**28)[8:]
    runs = np.frombuffer(offsets, ">i4", len(offsets) // 8 * 2).reshape(-1, 2).astype(np.int64)
    is_video = _read(file, _find(file, trak, b"mdia", b"hdlr"), 12)[8:] == b"vide"
    return track_id, Track(is_video, (a, b, c, d), int.from_bytes(sizes[8:12]), runs)


def _matrix(header: bytes, offset: int, long_offset: int) -> Matrix:
    a, b, _, c, d = struct.unpack_from(">5i", header, long_offset if header[0] else offset)
    return (a / 2**16, b / 2**16, c / 2**16, d / 2**16) if a or b else (1, 0, 0, 1)


def _boxes(file: IO[bytes], parent: Box) -> Iterator[tuple[bytes, Box]]:
    position, stop = parent
    for _ in range(_MAX_BOXES):
        file.seek(min(position, stop))
        head = file.read(16)
        if position + 8 > stop or len(head) < 8:
            return
        length, name = struct.unpack_from(">I4s", head)
        skip = 16 if length == 1 else 8
        length = int.from_bytes(head[8:]) if length == 1 else length or stop - position
        if length < skip:
            return
        yield name, (position + skip, position + length)
        position += length


def _find(file: IO[bytes], box: Box, *path: bytes) -> Box | None:
    for step in path:
        found = next((child for name, child in _boxes(file, box) if name == step and child[1] <= box[1]), None)
        if found is None:
            return None
        box = found
    return box


def _read(file: IO[bytes], box: Box | None, limit: int) -> bytes:
    if box is None:
        return b""
    file.seek(box[0])
    return file.read(min(limit, box[1] - box[0]))
