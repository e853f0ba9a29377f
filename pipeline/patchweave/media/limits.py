"""Rejects an item that is past one of the limits in the source settings."""

from patchweave.config.settings import SourceSettings
from patchweave.errors import SampleError


def refuse_past(limit_name: str, value: float, subject: str, limits: SourceSettings) -> None:
    if value > getattr(limits, limit_name):
        raise SampleError("limit", f"{subject} is past {limit_name} ({getattr(limits, limit_name):,})")


def refuse_long(frames: int, seconds: float, limits: SourceSettings) -> None:
    if frames > limits.max_video_frames:
        raise SampleError("limit", f"it has more frames than max_video_frames ({limits.max_video_frames:,})")
    if seconds > limits.max_video_seconds:
        raise SampleError("limit", f"{seconds:,.0f} s is longer than max_video_seconds ({limits.max_video_seconds:,g})")
