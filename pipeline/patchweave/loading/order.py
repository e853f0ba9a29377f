"""The rows of an epoch, as a pure function of the samples' sizes, the seed and the epoch."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from patchweave.config.settings import MAX_ITEMS
from patchweave.loading.packing import pack
from patchweave.loading.recipe import Recipe
from patchweave.plan.facts import Integers

_PACKED_TOGETHER = 2**16
_SHARDS, _SAMPLES, _ROWS, DRAWS, _SWAPS = range(5)  # separate streams of random numbers


@dataclass(frozen=True, slots=True, eq=False)
class Source:
    """What the order needs to know of each sample of one dataset."""

    places: Integers
    lengths: Integers
    items: Integers
    shards: Integers
    shuffle_shards: int | None  # how many shards are shuffled together; None is all


@dataclass(frozen=True, slots=True, eq=False)
class EpochPlan:
    sources: Integers  # for each member of a row, its dataset
    places: Integers  # and its place there
    row_starts: Integers

    @property
    def rows(self) -> int:
        return len(self.row_starts) - 1

    def steps(self, step_rows: int) -> int:
        return math.ceil(self.rows / step_rows)


def random_bits(count: int, *key: int) -> NDArray[np.uint64]:
    """Random numbers for a key, from the bit generator itself, whose stream NumPy promises never to change."""
    return np.random.PCG64(np.random.SeedSequence(key)).random_raw(count)


def plan_epoch(sources: Sequence[Source], recipe: Recipe, epoch: int, variant: int | None = None) -> EpochPlan:
    """Order and pack an epoch's samples.

    A `variant` has as many rows as the epoch itself, in another order, and with samples of equal size swapped.
    """
    owners, samples = _stream(sources, recipe, epoch)
    stream = np.cumsum([0, *(len(source.lengths) for source in sources)])[owners] + samples
    places = np.concatenate([source.places for source in sources])[stream]
    if not recipe.pack:
        return EpochPlan(owners, places, np.arange(len(samples) + 1))
    # A window of a sample is packed as if it had the greatest size that it can have.
    lengths = np.concatenate([source.lengths for source in sources])[stream].clip(max=recipe.context)
    items = np.concatenate([source.items for source in sources])[stream].clip(max=recipe.max_items or MAX_ITEMS)
    # Packing reorders samples, so it must stay within what the cache holds.
    reaches = (s.shuffle_shards * len(s.shards) // (int(s.shards.max()) + 2) // 2 for s in sources if s.shuffle_shards)
    chunks = math.ceil(len(samples) / max(64, min(reaches, default=_PACKED_TOGETHER)))
    members, sizes = [], []
    for number, (start, stop) in enumerate(itertools.pairwise(np.arange(chunks + 1) * len(samples) // chunks)):
        packed, counts = pack(lengths[start:stop], recipe.context, items[start:stop], recipe.max_items or 0)
        packed += start
        if variant is not None:
            packed = _swap_equals(
                packed, lengths, items, random_bits(len(packed), recipe.seed, _SWAPS, variant, number)
            )
        # Rows come out longest sample first, which is no order to train in.
        order = random_bits(len(counts), recipe.seed, _ROWS, epoch if variant is None else variant, number).argsort()
        shift = (np.cumsum(counts) - counts)[order] - (np.cumsum(counts[order]) - counts[order])
        members.append(packed[np.arange(len(packed)) + np.repeat(shift, counts[order])])
        sizes.append(counts[order])
    chosen = np.concatenate(members)
    return EpochPlan(owners[chosen], places[chosen], np.cumsum(np.concatenate([[0], *sizes])))


def join_plans(plans: Sequence[EpochPlan]) -> EpochPlan:
    """The rows of several plans, one plan after another."""
    sources, places = np.concatenate([p.sources for p in plans]), np.concatenate([p.places for p in plans])
    return EpochPlan(sources, places, np.cumsum(np.concatenate([[0], *(np.diff(p.row_starts) for p in plans)])))


def _swap_equals(members: Integers, lengths: Integers, items: Integers, draws: NDArray[np.uint64]) -> Integers:
    """Shuffle `members` among those with the same length and number of items."""
    sizes, swapped = (lengths[members], items[members]), members.copy()
    swapped[np.lexsort(sizes)] = members[np.lexsort((draws, *sizes))]
    return swapped


def _stream(sources: Sequence[Source], recipe: Recipe, epoch: int) -> tuple[Integers, Integers]:
    """The dataset and the index of each sample in an epoch, which interleaves the next stretch of each dataset."""
    if len(sources) == 1:
        samples = _one_pass(sources[0], recipe, 0, epoch)
        return np.zeros_like(samples), samples
    sizes = [s.lengths.clip(max=recipe.context) if recipe.mix == "tokens" else np.ones_like(s.lengths) for s in sources]
    totals = [int(size.sum()) for size in sizes]
    weights = list(map(Fraction, recipe.weights or totals))
    owners, picks, moments = [], [], []
    for number, (source, size, total) in enumerate(zip(sources, sizes, totals, strict=True)):
        quota = weights[number] / sum(weights) * sum(totals)
        first, stop = math.ceil(epoch * quota), math.ceil((epoch + 1) * quota)
        for lap in range(first // total, math.ceil(stop / total)):
            order = _one_pass(source, recipe, number, lap)
            starts = lap * total + np.cumsum(size[order]) - size[order]
            taken = (starts >= first) & (starts < stop)
            picks.append(order[taken])
            owners.append(np.full(taken.sum(), number))
            moments.append((starts[taken] + size[order][taken] / 2 - first) / float(quota))
    merged = np.concatenate(moments).argsort(kind="stable")
    return np.concatenate(owners)[merged], np.concatenate(picks)[merged]


def _one_pass(source: Source, recipe: Recipe, number: int, lap: int) -> Integers:
    if not recipe.shuffle:
        return np.arange(len(source.lengths))
    order = random_bits(len(source.lengths), recipe.seed, _SAMPLES, number, lap).argsort()
    if source.shuffle_shards is None:
        return order
    ranks = random_bits(int(source.shards.max()) + 1, recipe.seed, _SHARDS, number, lap).argsort()
    blocks = (ranks // source.shuffle_shards)[source.shards]
    return order[blocks[order].argsort(kind="stable")]
