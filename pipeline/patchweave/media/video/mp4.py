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
    matrix: Matrix
    sample_count: int
    offset_runs: Integers  # (runs, 2): a number of samples, and their presentation time less decoding time


@dataclass(frozen=True, slots=True)
class Movie:
    tracks: dict[int, Track]  # the video tracks, by id
    is_fragmented: bool


def read_movie(file: IO[bytes], size: int) -> Movie:
    moov: dict[bytes, list[Box]] = {}
    for name, (start, stop) in _boxes(file, (0, size)):
        if not moov and name == b"moov" and stop <= size:
            moov = _children(file, (start, stop))
            if b"mvex" not in moov:
                break  # its index will show whether all the data is there
        elif moov and stop > size and name in (b"moof", b"mdat"):
            raise SampleError("damaged", "the video is truncated: the file ends inside a fragment")
    if not moov:
        raise SampleError("damaged", "the video is truncated or was never finished: it has no index (moov box)")
    outer = _matrix(_read(file, moov.get(b"mvhd"), 128), 36)
    tracks = (_video_track(file, _children(file, trak), outer) for trak in moov.get(b"trak", ()))
    return Movie(dict(filter(None, tracks)), b"mvex" in moov)


def _video_track(file: IO[bytes], trak: dict[bytes, list[Box]], outer: Matrix) -> tuple[int, Track] | None:
    media = _inside(file, trak, b"mdia")
    if _read(file, media.get(b"hdlr"), 12)[8:] != b"vide":
        return None
    header = _read(file, trak.get(b"tkhd"), 128)
    (a, b, c, d), (e, f, g, h) = _matrix(header, 40), outer
    (track_id,) = struct.unpack_from(">i", header, 20 if header[0] else 12)
    table = _inside(file, _inside(file, media, b"minf"), b"stbl")
    offsets = _read(file, table.get(b"ctts"), 2**28)[8:]
    runs = np.frombuffer(offsets, ">i4", len(offsets) // 8 * 2).reshape(-1, 2).astype(np.int64)
    matrix = (a * e + b * g, a * f + b * h, c * e + d * g, c * f + d * h)
    return track_id, Track(matrix, int.from_bytes(_read(file, table.get(b"stsz"), 12)[8:]), runs)


def _matrix(header: bytes, offset: int) -> Matrix:
    offset += 12 * any(header[:1])  # version 1 has longer times
    if len(header) < offset + 20:
        raise SampleError("damaged", "the video's header is damaged")
    a, b, _, c, d = struct.unpack_from(">5i", header, offset)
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


def _children(file: IO[bytes], parent: Box) -> dict[bytes, list[Box]]:
    children: dict[bytes, list[Box]] = {}
    for name, (start, stop) in _boxes(file, parent):
        children.setdefault(name, []).append((start, min(stop, parent[1])))
    return children


def _inside(file: IO[bytes], boxes: dict[bytes, list[Box]], name: bytes) -> dict[bytes, list[Box]]:
    if name not in boxes:
        raise SampleError("damaged", "the video's header is damaged")
    return _children(file, boxes[name][0])


def _read(file: IO[bytes], boxes: list[Box] | None, limit: int) -> bytes:
    if not boxes:
        return b""
    start, stop = boxes[0]
    file.seek(start)
    return file.read(max(0, min(limit, stop - start)))
