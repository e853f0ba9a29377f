"""Reads which stretch of a video a record means, and how far apart the frames of a list are."""

import re
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from patchweave.errors import SampleError
from patchweave.samples import Media, Sample, media_of
from patchweave.sources.fields import Fields, plain
from patchweave.sources.names import quoted
from patchweave.sources.values import as_list

_EDGE = re.compile(r"(?:video|clip|segment|time)?(start|end)(?:time|timestamp|s|secs?|seconds?)?")
_OTHER_UNITS = re.compile(r"(?:video|clip)?(?:start|end)(?:time)?(?:frame|frameindex|ms)|frame(?:start|end)")
_PAIR = re.compile(r"(?:video)?(?:clip|span|segment)|(?:clip|time)(?:range|span)")
_CAPTION_PAIR = re.compile(r"timestamps?|segments")  # beside a question, these are as often where its answer lies
_CLOCK = re.compile(r"\s*(?:(?:(\d{1,6}):)?(\d{1,6}):)?((?:\d{1,12}(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d\d?)?)\s*")
_SPAN_AS_TEXT = re.compile(r"\s*(?:[\[(]\s*\[?[\d'\"]|[\d:.]+\s*[-,]\s*[\d:.]+\s*$)")


def timed(video: Media, fields: Fields, rate: str = "", pairs: Sequence[str] | None = None) -> Media:
    """Give a video the span and frame rate stated beside it.

    `rate` names a further field for the rate, and `pairs` the fields that may hold both ends of the span.
    """
    if video.frame_rate is not None and (name := fields.first("framerate", "samplefps", rate)):
        per_second = _number(fields.take(name), fields.spelling(name))
        if not 1e-6 <= per_second <= 1e6:
            raise SampleError("record", f"{fields.spelling(name)} must be frames a second, not {per_second:g}")
        video = replace(video, frame_rate=per_second)
    if video.start or video.end is not None or _is_already_cut(fields):
        return video
    edges = _edges(fields, pairs)
    start, end = edges.get("start", 0), edges.get("end")
    if end is not None and end <= start:
        raise SampleError("record", f"end ({end:g} s) must be after start ({start:g} s)")
    return replace(video, start=start, end=end) if edges else video


def with_record_span(sample: Sample, fields: Fields, kept: Sequence[str]) -> Sample:
    """Apply a record's own span to its videos. Beside a picture, `start` and `end` mean something else."""
    if not any(item.kind == "video" for item in media_of(sample)):
        return sample
    may_be_spans = () if sample.turns else filter(_CAPTION_PAIR.fullmatch, fields)
    pairs = [*filter(_PAIR.fullmatch, fields), *may_be_spans]
    # A kept field that is not one span, such as a CLIP embedding, is only data.
    pairs = [name for name in pairs if name not in map(plain, kept) or _is_one_span(fields, name)]
    parts = (timed(p, fields, pairs=pairs) if isinstance(p, Media) and p.kind == "video" else p for p in sample.parts)
    return replace(sample, parts=tuple(parts))


def _is_already_cut(fields: Fields) -> bool:
    """Whether the times are those of a longer video from which the file was cut, as in MSR-VTT and video2dataset."""
    return fields.spelling("starttime") == "start time" or bool(fields.first("clips") and fields.first("status"))


def _edges(fields: Fields, pairs: Sequence[str] | None = None) -> dict[str, float]:
    edges: dict[str, float] = {}
    for name in fields:
        value = fields.peek(name)
        is_span = isinstance(value, list | dict) or (isinstance(value, str) and _SPAN_AS_TEXT.match(value))
        if is_span and (_PAIR.fullmatch(name) if pairs is None else name in pairs):
            edges = _pair(fields, name) | edges
        elif (match := _EDGE.fullmatch(name)) and match[1] not in edges and value != "":
            edges[match[1]] = _number(fields.take(name), fields.spelling(name))
    if not edges and (other := next(filter(_OTHER_UNITS.fullmatch, fields), None)):
        raise SampleError("record", f"{fields.spelling(other)} is not read; give the span in seconds, as start and end")
    return edges


def _pair(fields: Fields, name: str) -> dict[str, float]:
    value, what = fields.take(name), fields.spelling(name)
    if isinstance(value, dict):
        return _edges(fields.inside(name, value))
    pair = as_list(value, what)
    pair = pair[0] if len(pair) == 1 and isinstance(pair[0], list) else pair
    if len(pair) not in (0, 2) or any(isinstance(time, list | dict) for time in pair):
        raise SampleError("record", f"{what} must be a start and an end, in seconds")
    return {edge: _number(time, what) for edge, time in zip(("start", "end"), pair, strict=False) if time is not None}


def _is_one_span(fields: Fields, name: str) -> bool:
    try:
        return bool(_pair(fields, name))
    except SampleError:
        return False


def _number(value: Any, what: str) -> float:
    """Read a number, also from a cell's text or a clock time such as 00:01:02.5."""
    if isinstance(value, str) and (clock := _CLOCK.fullmatch(value)):
        value = sum(float(part or 0) * unit for part, unit in zip(clock.groups(), (3600, 60, 1), strict=True))
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < 1e9:
        raise SampleError("record", f"{what} must be a number from 0 up, not {quoted(value)}")
    return float(value)
