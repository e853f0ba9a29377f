"""How much of a video a window would hold."""

import bisect
import math
from collections.abc import Callable

from msgspec.structs import replace

from patchweave.errors import SampleError
from patchweave.plan.facts import VideoFacts, steady_video
from patchweave.plan.profile import Profile, plan_video


def highest_rate(profile: Profile, facts: VideoFacts, room: int) -> tuple[int, float]:
    """Return the most frames of this video that fit in `room` positions, and that as frames a second."""

    def positions(frames: int) -> int:
        return plan_video(replace(profile, sampling=replace(profile.sampling, frames=frames)), facts).sequence_tokens

    frames = _most(positions, room, 1, min(len(facts.ticks), profile.sampling.max_frames or 2**62))
    return frames, frames / float(facts.duration)


def longest_seconds(profile: Profile, facts: VideoFacts, room: int) -> float:
    """Return how long a video like this one could be and still fit in `room`; infinity if a day would."""
    sampling = profile.sampling
    native = len(facts.ticks) / float(facts.duration)
    rate = native if sampling.fps == "all" else min(native, sampling.fps)

    def positions(frames: int) -> int:
        return plan_video(
            profile, steady_video(facts.width, facts.height, frames, rate, facts.has_audio)
        ).sequence_tokens

    a_day = math.ceil(24 * 3600 * rate)
    frames = _most(positions, room, min(2, profile.temporal), a_day)
    return math.inf if frames == a_day else frames / rate


def _most(positions: Callable[[int], int], room: int, least: int, limit: int) -> int:
    def is_too_many(count: int) -> bool:
        try:
            return positions(count) > room
        except SampleError:
            return True

    # Doubling first keeps the work in proportion to the answer.
    low, high = 0, min(least, limit)
    while not is_too_many(high):
        if high == limit:
            return limit
        low, high = high, min(limit, 2 * high)
    return low and low + bisect.bisect_left(range(low + 1, high), True, key=is_too_many)
