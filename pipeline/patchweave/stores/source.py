"""A planned item as a store is given it, so that stores need not know the decoders."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from patchweave.config.settings import SourceSettings
from patchweave.media.canvas import Pixels, canvas_for
from patchweave.media.items import Probe, decode
from patchweave.plan.facts import VideoFacts
from patchweave.plan.profile import ItemPlan, Patching
from patchweave.stores.items import ItemRecord

_PIXELS_FOR_ALL_THREADS = 20_000_000  # each thread has a decoder, with its reference frames
_PIXELS_WORTH_A_STRETCH = 4_000_000  # each opens the file again
_STRETCHES_A_THREAD = 6
_Result = TypeVar("_Result")


class PlannedItem:
    """Decodes an item as planned, on at most `threads` threads. Raises SampleError if it cannot."""

    def __init__(self, probe: Probe, plan: ItemPlan, patching: Patching, limits: SourceSettings, threads: int) -> None:
        self.probe, self.limits, self._plan, self._temporal = probe, limits, plan, patching.temporal
        self._threads = min(threads, _PIXELS_FOR_ALL_THREADS // (plan.width * plan.height))
        self.canvases = [canvas_for(patching, view) for view in plan.views]
        sizes = (plan.width, plan.height, plan.steps, plan.views)
        self.record = ItemRecord(plan.kind, probe.media.name, *sizes, plan.frame_seconds, plan.step_seconds)

    def frames(self, steps: range) -> Iterator[list[Pixels]]:
        """Yield the views of each frame of those time steps."""
        indices = self._plan.frame_indices[steps.start * self._temporal : steps.stop * self._temporal]
        return decode(self.probe, indices, self.canvases, self.limits)

    def in_stretches(self, work: Callable[[range], Iterable[_Result]]) -> Iterator[_Result]:
        """Call `work` for runs of time steps that together cover the item, and yield what it yields, in order."""
        stretches = self.stretches()
        if len(stretches) == 1:
            yield from work(stretches[0])
            return
        with ThreadPoolExecutor(self._threads) as threads:
            for results in threads.map(lambda steps: list(work(steps)), stretches):
                yield from results

    def stretches(self) -> list[range]:
        """Cut the time steps only where a keyframe lies between two, so that no thread repeats another's decoding."""
        facts, plan = self.probe.facts, self._plan
        if self._threads < 2 or not isinstance(facts, VideoFacts) or facts.keyframes is None:
            return [range(plan.steps)]
        groups = np.searchsorted(facts.keyframes, plan.frame_indices, side="right")
        cuts = np.flatnonzero(np.diff(groups)[self._temporal - 1 :: self._temporal]) + 1
        spanned_pixels = (plan.frame_indices[-1] - plan.frame_indices[0]) * plan.width * plan.height
        count = min(self._threads * _STRETCHES_A_THREAD, spanned_pixels // _PIXELS_WORTH_A_STRETCH) if len(cuts) else 1
        nearest = {int(cuts[np.abs(cuts - plan.steps * part / count).argmin()]) for part in range(1, count)}
        return list(itertools.starmap(range, itertools.pairwise((0, *sorted(nearest), plan.steps))))
