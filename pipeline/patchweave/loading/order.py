"""The rows of an epoch, as a pure function of the samples' sizes, the seed and the epoch."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from patchweave.config.settings import MAX_ITEMS
from patchweave.loading.packing import pack
from patchweave.plan.facts import Integers

Mix = Literal["samples", "tokens"]

_PACKED_TOGETHER = 2**16
_SHARDS, _SAMPLES, _ROWS, DRAWS = range(4)  # separate streams of random numbers


@dataclass(frozen=True, slots=True, eq=False)
class Source:
    """One dataset's index."""

    lengths: Integers
    items: Integers
    shard_starts: Integers
    shuffle_shards: int | None  # how many shards are shuffled together; None is all


@dataclass(frozen=True, slots=True)
class Recipe:
    context: int
    pack: bool
    max_items: int | None
    shuffle: bool
    seed: int
    weights: tuple[float, ...] | None
    mix: Mix


@dataclass(frozen=True, slots=True, eq=False)
class EpochPlan:
    sources: Integers  # for each member of a row, its dataset
    samples: Integers  # and its index there
    row_starts: Integers

    @property
    def rows(self) -> int:
        return len(self.row_starts) - 1


def random_bits(count: int, *key: int) -> NDArray[np.uint64]:
    """From the bit generator itself, whose stream NumPy promises never to change."""
    return np.random.PCG64(np.random.SeedSequence(key)).random_raw(count)


def plan_epoch(sources: Sequence[Source], recipe: Recipe, epoch: int) -> EpochPlan:
    owners, samples = _stream(sources, recipe, epoch)
    if not recipe.pack:
        return EpochPlan(owners, samples, np.arange(len(samples) + 1))
    places = np.cumsum([0, *(len(source.lengths) for source in sources)])[owners] + samples
    # A window of a sample is packed as if it had the greatest size that it can have.
    lengths = np.concatenate([source.lengths for source in sources])[places].clip(max=recipe.context)
    items = np.concatenate([source.items for source in sources])[places].clip(max=recipe.max_items or MAX_ITEMS)
    # Packing reorders samples, so it must stay within what the cache holds.
    reaches = (s.shuffle_shards * len(s.lengths) // len(s.shard_starts) // 2 for s in sources if s.shuffle_shards)
    chunks = math.ceil(len(samples) / max(64, min(reaches, default=_PACKED_TOGETHER)))
    members, sizes = [], []
    for number, (start, stop) in enumerate(itertools.pairwise(np.arange(chunks + 1) * len(samples) // chunks)):
        packed, counts = pack(lengths[start:stop], recipe.context, items[start:stop], recipe.max_items or 0)
        # Rows come out longest sample first, which is no order to train in.
        order = random_bits(len(counts), recipe.seed, _ROWS, epoch, number).argsort()
        shift = np.repeat(
            (np.cumsum(counts) - counts)[order] - (np.cumsum(counts[order]) - counts[order]), counts[order]
        )
        members.append(start + packed[np.arange(len(packed)) + shift])
        sizes.append(counts[order])
    chosen = np.concatenate(members)
    return EpochPlan(owners[chosen], samples[chosen], np.cumsum(np.concatenate([[0], *sizes])))


def _stream(sources: Sequence[Source], recipe: Recipe, epoch: int) -> tuple[Integers, Integers]:
    """Each dataset is an endless run of shuffled passes. An epoch interleaves the next stretch of each."""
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
    ranks = random_bits(len(source.shard_starts) - 1, recipe.seed, _SHARDS, number, lap).argsort()
    blocks = np.repeat(ranks // source.shuffle_shards, np.diff(source.shard_starts))
    return order[blocks[order].argsort(kind="stable")]
