"""Reads which stretch of a video a record means, and how far apart the frames of a list are."""

import re
from typing import Any

from msgspec.structs import replace

from patchweave.errors import SampleError
from patchweave.samples import Media, Sample, media_of
from patchweave.sources.fields import Fields
from patchweave.sources.names import quoted
from patchweave.sources.values import as_list

_EDGE = re.compile(r"(?:video|clip|segment|time)?(start|end)(?:time|timestamp|s|secs?|seconds?)?")
_OTHER_UNITS = re.compile(r"(?:video|clip)?(?:start|end)(?:time)?(?:frame|frameindex|ms)|frame(?:start|end)")
_PAIRS = ("clip", "span", "segment")
_CLOCK = re.compile(r"\s*(?:(?:(\d{1,6}):)?(\d{1,6}):)?(\d{1,12}(?:\.\d*)?|\.\d+)\s*")


def timed(video: Media, fields: Fields, *more_rate_names: str) -> Media:
    """Give a video the span and frame rate that the fields beside it state."""
    if video.frame_rate is not None and (name := fields.first("framerate", "samplefps", *more_rate_names)):
        rate = _number(fields.take(name), fields.spelling(name))
        if not 1e-6 <= rate <= 1e6:
            raise SampleError("record", f"{fields.spelling(name)} must be a number of frames a second, not {rate:g}")
        video = replace(video, frame_rate=rate)
    if video.start or video.end is not None or _is_already_cut(fields):
        return video
    edges = _edges(fields)
    start, end = edges.get("start", 0), edges.get("end")
    if end is not None and end <= start:
        raise SampleError("record", f"end ({end:g} s) must be after start ({start:g} s)")
    return replace(video, start=start, end=end) if edges else video


def with_record_span(sample: Sample, fields: Fields) -> Sample:
    """Apply a record's own span to its videos. Beside a picture, `start` and `end` mean something else."""
    if not any(item.kind == "video" for item in media_of(sample)):
        return sample
    parts = (timed(part, fields) if isinstance(part, Media) and part.kind == "video" else part for part in sample.parts)
    return replace(sample, parts=tuple(parts))


def _is_already_cut(fields: Fields) -> bool:
    """Whether the times are those of a longer video from which the file was cut, as in MSR-VTT and video2dataset."""
    return fields.spelling("starttime") == "start time" or bool(fields.first("clips") and fields.first("status"))


def _edges(fields: Fields) -> dict[str, float]:
    edges: dict[str, float] = {}
    for name in fields:
        value = fields.peek(name)
        if name in _PAIRS and (isinstance(value, list) or str(value).startswith("[")):
            what = fields.spelling(name)
            if len(pair := as_list(fields.take(name), what)) != 2:
                raise SampleError("record", f"{what} must be a start and an end, in seconds")
            given = zip(("start", "end"), pair, strict=True)
            edges = {edge: _number(time, what) for edge, time in given if time is not None} | edges
        elif (match := _EDGE.fullmatch(name)) and match[1] not in edges and value != "":
            edges[match[1]] = _number(fields.take(name), fields.spelling(name))
    if not edges and (other := next(filter(_OTHER_UNITS.fullmatch, fields), None)):
        raise SampleError("record", f"{fields.spelling(other)} is not read; give the span in seconds, as start and end")
    return edges


def _number(value: Any, what: str) -> float:
    """Read a number, also from a cell's text or a clock time such as 00:01:02.5."""
    if isinstance(value, str) and (clock := _CLOCK.fullmatch(value)):
        return sum(float(part or 0) * unit for part, unit in zip(clock.groups(), (3600, 60, 1), strict=True))
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < 1e9:
        raise SampleError("record", f"{what} must be a number from 0 up, not {quoted(value)}")
    return float(value)
