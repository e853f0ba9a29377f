"""Which frames of a video to take."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta, Struct

from patchweave.errors import SampleError
from patchweave.plan.facts import Integers, VideoFacts, as_fraction
from patchweave.plan.geometry import Whole


class Sampling(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    fps: Annotated[float, Meta(gt=0)] | Literal["all"] = 1.0
    frames: Whole | None = None  # overrides fps
    min_frames: Whole = 1
    max_frames: Whole | None = None
    # `time` takes the frames on screen at even times, and the others go by frame number. `index` and `trimmed` spread
    # from the first frame to the last, `stride` takes the start of each of n equal stretches and `centred` its middle.
    # `even` takes an even number of frames, and 32 or 64 is the width of the floats.
    pick: Literal["time", "even-index32", "index64", "trimmed", "stride", "even-stride", "centred"] = "time"
    snap_seconds: float = 0


@dataclass(frozen=True, slots=True)
class Span:
    """The part of a video that is used: half-open, in seconds from the first frame."""

    start: Fraction
    end: Fraction


def span_of(facts: VideoFacts, start: float, end: float | None) -> Span:
    first = as_fraction(start)
    if first >= facts.duration:
        raise SampleError("record", f"start is {start:g} s, but the video ends at {float(facts.duration):g} s")
    return Span(first, facts.duration if end is None else min(facts.duration, as_fraction(end)))


def instants(sampling: Sampling, span: Span, tick_seconds: Fraction) -> tuple[int, Fraction] | None:
    """Return how many even times are wanted and their spacing, or None if the choice needs every frame's time."""
    if sampling.pick != "time" or (sampling.frames is None and sampling.fps == "all"):
        return None
    length = span.end - span.start
    count = sampling.frames
    if count is None:
        interval = 1 / as_fraction(float(sampling.fps))
        count = max(1, math.ceil((length - _rounding(tick_seconds)) / interval))
        if sampling.min_frames <= count <= (sampling.max_frames or count):
            return count, interval
    count = min(max(count, 1 if sampling.frames else sampling.min_frames), sampling.max_frames or 2**62)
    return count, length / count


def choose_frames(facts: VideoFacts, sampling: Sampling, span: Span, is_frame_list: bool = False) -> Integers:
    """Return the frames to take, as ascending, distinct indices into `facts.ticks`."""
    first, stop = frame_range(facts, span)
    wanted = instants(sampling, span, facts.tick_seconds)
    if wanted is not None:
        chosen = _by_time(facts, sampling, span, first, stop, *wanted)
    elif sampling.frames is None and sampling.fps == "all":
        count = min(stop - first, sampling.max_frames or stop)
        chosen = first + np.arange(count) * (stop - first) // count
    else:
        chosen = first + _by_number(sampling, stop - first, average_rate(facts, span), is_frame_list)
    if sampling.snap_seconds and facts.keyframes is not None:
        return _snap(facts, facts.keyframes, chosen, span, sampling.snap_seconds)
    return chosen


def frame_range(facts: VideoFacts, span: Span) -> tuple[int, int]:
    """Return the half-open range of the frames that are on screen at some time in the span."""
    first = int(_on_screen(facts, span.start, Fraction(0), 1)[0]) if span.start else 0
    end_tick = math.ceil((span.end - _rounding(facts.tick_seconds)) / facts.tick_seconds)
    return first, max(first + 1, int(np.searchsorted(facts.ticks, end_tick)))


def average_rate(facts: VideoFacts, span: Span) -> float:
    first, stop = frame_range(facts, span)
    if stop - first == len(facts.ticks):
        return facts.frame_rate
    end_tick = int(facts.ticks[stop]) if stop < len(facts.ticks) else facts.end_tick
    return float((stop - first) / ((end_tick - int(facts.ticks[first])) * facts.tick_seconds))


def _rounding(tick: Fraction) -> Fraction:
    """Return how late a frame may be for its own time, since Matroska stores 2/3 s as 0.667."""
    is_fine = 1000 * tick.numerator <= tick.denominator
    return Fraction(tick.numerator if is_fine else 0, 2 * tick.denominator)


def _on_screen(facts: VideoFacts, start: Fraction, interval: Fraction, count: int) -> Integers:
    # On a common denominator and in Python's integers, because the products can pass 64 bits.
    origin = start + _rounding(tick := facts.tick_seconds)
    base = origin.numerator * interval.denominator * tick.denominator
    stride = interval.numerator * origin.denominator * tick.denominator
    scale = origin.denominator * interval.denominator * tick.numerator
    ticks = np.fromiter(((base + index * stride) // scale for index in range(count)), np.int64, count)
    return np.searchsorted(facts.ticks, ticks, side="right") - 1


def _by_time(
    facts: VideoFacts, sampling: Sampling, span: Span, first: int, stop: int, count: int, interval: Fraction
) -> Integers:
    by_rate = sampling.frames is None and interval == 1 / as_fraction(float(sampling.fps))
    if by_rate and count > 4 * (stop - first):
        # Far more times than frames: ask of each frame whether a time falls on it, so that work follows the frames.
        edges = np.append(facts.ticks[first + 1 : stop], facts.end_tick) * float(facts.tick_seconds / interval)
        passed = np.ceil(edges - float((span.start + _rounding(facts.tick_seconds)) / interval) - 1e-9)
        return first + np.flatnonzero(np.diff(passed.clip(max=count), prepend=0) > 0)
    if by_rate:
        return np.array(sorted(set(_on_screen(facts, span.start, interval, count).tolist())), np.int64)
    if count >= stop - first:
        return np.arange(first, stop)
    # A count is a promise, so a frame that stays on screen for long gives way to its neighbours.
    order = np.arange(count)
    slack = np.maximum.accumulate(_on_screen(facts, span.start, interval, count) - order)
    return np.minimum(slack, stop - count) + order


def _by_number(sampling: Sampling, total: int, rate: float, is_frame_list: bool) -> Integers:
    """Choose among `total` frames as the sampler that `pick` names does."""
    if sampling.pick == "trimmed":
        return _trimmed(sampling, total, rate)
    wanted = sampling.frames or max(total / rate * float(sampling.fps), sampling.min_frames)
    count = int(min(wanted, sampling.max_frames or total, total))
    if is_frame_list and count == total:
        return np.arange(total)  # an odd last frame is repeated to fill its step
    if total < 2 and sampling.pick in ("even-index32", "even-stride", "index64"):
        raise SampleError("model", "it has one frame, and this model needs at least two")
    if sampling.pick.startswith("even") and not sampling.frames:
        count = max(1, count // 2 * 2)
    elif sampling.pick == "even-stride":
        count = max(1, min(round(count / 2), total // 2) * 2)
    order = np.arange(count)
    match sampling.pick:
        case "index64":
            return np.linspace(0, total - 1, count).round().astype(np.int64)
        case "stride":
            return order * total // count
        case "even-stride" | "centred":
            shift = total / count / 2 if sampling.pick == "centred" else 0
            return (shift + order * (total / count)).astype(np.float32).astype(np.int64)
    # As torch.linspace does it: a float32 step, counted from the nearer end.
    step = float(np.float32(total - 1) / np.float32(max(1, count - 1)))
    spread = np.where(order < max(1, count // 2), step * order, total - 1 - step * (count - 1 - order))
    return spread.astype(np.float32).round().astype(np.int64)


def _trimmed(sampling: Sampling, total: int, rate: float) -> Integers:
    """Spread frames from first to last, leaving out a second at each end of a video that is past the cap."""
    seconds, fps, cap = total / rate, float(sampling.fps if sampling.frames is None else 0), sampling.max_frames
    count = min(sampling.frames or max(1, round(fps * seconds)), cap or 2**62)
    first, last = 0, total - 1
    if fps and cap and seconds - 2 > cap * fps and int(rate) < (end := min(int(total - rate), last)):
        first, last = int(rate), end
    return np.unique(np.linspace(first, last, min(count, 2 * total), dtype=np.int64))


def _snap(facts: VideoFacts, keyframes: Integers, chosen: Integers, span: Span, reach_seconds: float) -> Integers:
    """Move each frame to the one nearby that is fewest frames past a keyframe. The ranges never overlap."""
    times = facts.ticks[chosen]
    interval = (span.end - span.start) / len(chosen)
    reach = float(min(as_fraction(reach_seconds), interval / 2) / facts.tick_seconds)
    lows = np.searchsorted(facts.ticks, times - reach)
    highs = np.searchsorted(facts.ticks, times + reach, side="right")
    borders = np.searchsorted(facts.ticks, (times[:-1] + times[1:]) / 2, side="right")
    first, stop = frame_range(facts, span)
    lows, highs = np.maximum(lows, [first, *borders]), np.minimum(highs, [*borders, stop])
    snapped = lows.copy()
    for position, (low, high) in enumerate(np.searchsorted(keyframes, np.stack([lows, highs], axis=1))):
        if low < high:
            near = keyframes[low:high]
            snapped[position] = near[np.abs(facts.ticks[near] - times[position]).argmin()]
    return np.asarray(snapped, np.int64)
