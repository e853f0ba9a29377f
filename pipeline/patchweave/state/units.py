"""Cuts the inputs into units. The cuts depend on the inputs alone, never on the number of workers."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from msgspec import Struct

from patchweave.samples import Media, Sample
from patchweave.sources.names import kind_of

_LEAST_SECONDS, _MOST_SECONDS = 0.1, 3.0
_UNITS_AHEAD = 12  # a unit is this share of what is left, so units shrink and all workers end together
_MOST_THREADS = 8
_IMAGE_SECONDS = 2e-3  # however small it is


class Unit(Struct, frozen=True):
    number: int
    samples: tuple[Sample, ...]
    revision: int = 0
    threads: int = 1  # changes only speed


@dataclass(frozen=True, slots=True)
class Cut:
    """A unit, as a range of positions among the inputs."""

    first: int
    last: int
    inputs: int
    seconds: float


def build_seconds(sample: Sample) -> float:
    """Rough processor time, from file sizes: good enough to size units and draw a progress bar."""
    seconds = 1e-4
    for part in sample.parts:
        if not isinstance(part, Media):
            seconds += len(part.text) * 5e-7
        elif part.kind == "video" and part.frame_rate is None:
            seconds += 0.02 + part.blobs[0].size * 2e-7
        else:
            seconds += sum(_IMAGE_SECONDS + blob.size * 8e-9 for blob in part.blobs if not blob.problem)
    return seconds


def count_seconds(sample: Sample) -> float:
    seconds = 5e-5
    for part in sample.parts:
        if not isinstance(part, Media):
            seconds += len(part.text) * 5e-7
        elif kind_of(part.name) != "video":
            seconds += 1e-4
        elif part.name.lower().endswith((".mp4", ".mov", ".m4v")):
            seconds += 6e-4
        else:
            seconds += 5e-3 + part.blobs[0].size * 1e-9
    return seconds


def cut_units(inputs: Iterable[tuple[int, float, int]], total_seconds: float, max_inputs: int) -> Iterator[Cut]:
    """`inputs` are position, seconds and group. Neighbours of one group share media, and stay together if they can."""
    cut: Cut | None = None
    last_group = 0
    for position, seconds, group in inputs:
        target = min(_MOST_SECONDS, max(_LEAST_SECONDS, total_seconds / _UNITS_AHEAD))
        if cut:
            shares = group and group == last_group and cut.inputs < max_inputs + 64
            if not shares and (cut.seconds >= target or seconds >= target or cut.inputs >= max_inputs):
                yield cut
                total_seconds, cut = total_seconds - cut.seconds, None
        cut = (
            Cut(cut.first, position, cut.inputs + 1, cut.seconds + seconds)
            if cut
            else Cut(position, position, 1, seconds)
        )
        last_group = group
    if cut:
        yield cut


def threads_for(cut: Cut, total_seconds: float, workers: int) -> int:
    """A unit that is a large share of the job may decode its videos on several cores, or it would finish alone."""
    spare = workers > 1  # threads wait on each other for the GIL, so one more than the cores keeps those full
    return max(1, min(workers + spare, _MOST_THREADS, math.ceil(8 * workers * cut.seconds / total_seconds)))
