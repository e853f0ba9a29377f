"""Counts a picture or video that `--resolution` and `--duration` describe."""

import re
from collections.abc import Sequence

from patchweave.build.counting import Count, count_facts
from patchweave.config.settings import Settings
from patchweave.errors import UsageError
from patchweave.plan.facts import ImageFacts, steady_video


def count_imagined(resolution: str, duration: str | None, frame_rate: float, variants: Sequence[Settings]) -> Count:
    size = re.fullmatch(r"([1-9]\d{0,5})[xX*]([1-9]\d{0,5})", resolution.strip())
    if not size:
        raise UsageError(f"resolution cannot be {resolution!r}: give it as 1920x1080")
    width, height = int(size[1]), int(size[2])
    if duration is None:
        return count_facts(resolution, ImageFacts(width, height), variants)
    frames = round(parse_duration(duration) * frame_rate)
    if not 0 < frames <= (limit := variants[0].sources.max_video_frames):
        raise UsageError(f"that is {frames:,} frames; it must be from 1 to max_video_frames ({limit:,})")
    return count_facts(resolution, steady_video(width, height, frames, frame_rate), variants)


def parse_duration(text: str) -> float:
    number = r"(\d{1,9}(?:\.\d+)?)"
    clock = re.fullmatch(rf"(?:{number}:)?{number}:{number}", text)
    match = clock or re.fullmatch(rf"(?:{number}h)?(?:{number}m(?:in)?)?(?:{number}s?)?", text.lower().replace(" ", ""))
    if not match:
        raise UsageError(f"duration cannot be {text!r}: give it as 90, 90s, 5m, 2h or 1:30:00")
    return sum(float(value or 0) * unit for value, unit in zip(match.groups(), (3600, 60, 1), strict=True))
