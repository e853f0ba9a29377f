"""What headers say about a media item. Sizes are as displayed: upright, with square pixels."""

import functools
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]


@dataclass(frozen=True, slots=True)
class ImageFacts:
    width: int
    height: int


@dataclass(frozen=True, eq=False)
class VideoFacts:
    width: int
    height: int
    ticks: Integers  # when each frame appears, ascending from 0
    end_tick: int
    tick_seconds: Fraction
    keyframes: Integers | None = None  # indices into `ticks`; None if every frame costs the same
    has_audio: bool = False

    @functools.cached_property
    def duration(self) -> Fraction:
        return self.end_tick * self.tick_seconds

    @property
    def frame_rate(self) -> float:
        """The average rate, or the usual rate next to it if the timestamps are too coarse to tell the two apart."""
        average = len(self.ticks) / self.duration
        usual = (Fraction(round(average)), round(average * Fraction(1001, 1000)) * Fraction(1000, 1001))
        reach = min(self.tick_seconds, Fraction(1, 1000)) if self.end_tick > len(self.ticks) else 0
        near = [rate for rate in usual if rate and abs(len(self.ticks) / rate - self.duration) <= reach]
        return float(min(near, key=lambda rate: abs(rate - average), default=average))


def steady_video(width: int, height: int, frame_count: int, frame_rate: float, has_audio: bool = False) -> VideoFacts:
    ticks = np.arange(frame_count, dtype=np.int64)
    return VideoFacts(width, height, ticks, frame_count, 1 / as_fraction(frame_rate), None, has_audio)


@functools.lru_cache(maxsize=256)
def as_fraction(value: float) -> Fraction:
    """Return the fraction that a float was meant as: a tenth for 0.1, and 30000/1001 for 29.97002997002997."""
    simple = Fraction(value).limit_denominator(10**6)
    return simple if float(simple) == value else Fraction(value)
