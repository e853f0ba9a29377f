"""Splits a patch embedding into parts that 8-bit products can apply to exact pixels.

The weights are a coarse plane and a fine one for what that leaves over. Where a few directions hold nearly all of them,
as in ViT, `basis @ mix` takes those first, and the rest is so small that most patches can do without the fine plane.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from patchweave.embed.weights import Floats

# In double precision, so that the order of a threaded sum cannot change how a weight is rounded.
Doubles = NDArray[np.float64]

_LIMIT = 127
_BASIS_SHARE = 1 / 7  # of the directions, which costs under half as much as a plane
_MOST_DIRECTIONS = 128  # finding more would slow the start of a job with very large weights
_MOST_LEFT = 0.12  # if they leave more of the weights' norm, most patches need the fine plane anyway
_PROBES = 32


@dataclass(frozen=True, slots=True, eq=False)
class Plane:
    steps: NDArray[np.int8]
    scale: Floats  # of each column

    @property
    def values(self) -> Doubles:
        return self.steps.astype(np.float64) * self.scale


@dataclass(frozen=True, slots=True, eq=False)
class Shortcut:
    basis: Plane
    mix: Floats
    probe: Plane  # a few columns of the fine plane, scaled so that their product is about as long as that of them all


@dataclass(frozen=True, slots=True, eq=False)
class Planes:
    coarse: Plane
    fine: Plane
    shortcut: Shortcut | None


def split(weights: Doubles) -> Planes:
    """`weights` is (patch_length, width), with the channel last in each patch."""
    directions = _strongest_directions(weights)
    if np.linalg.norm(weights - directions @ (directions.T @ weights)) >= _MOST_LEFT * np.linalg.norm(weights):
        coarse = _plane(weights)
        return Planes(coarse, _plane(weights - coarse.values), None)
    basis = _plane(directions)
    spanning = basis.values
    inverse = np.linalg.solve(spanning.T @ spanning, spanning.T)
    coarse = _plane(weights - spanning @ (inverse @ weights))
    # Fitted after rounding, so that a patch inside the basis meets no rounding error at all.
    rest = weights - coarse.values
    mix = inverse @ rest
    fine = _plane(rest - spanning @ mix)
    largest = np.argsort(fine.scale, kind="stable")[-_PROBES:]
    probe_scale = np.full(len(largest), np.linalg.norm(fine.scale) / len(largest) ** 0.5, np.float32)
    return Planes(coarse, fine, Shortcut(basis, mix.astype(np.float32), Plane(fine.steps[:, largest], probe_scale)))


def _strongest_directions(weights: Doubles) -> Doubles:
    """Orthonormal columns. The three flat colours come first, because they are most of any picture."""
    flat = np.tile(np.eye(3), (len(weights) // 3, 1))
    count = 16 * round(min(weights.shape) * _BASIS_SHARE / 16)  # products take 16 columns at a time
    directions = weights[:, : min(count, _MOST_DIRECTIONS)]
    for _ in range(2):  # power iteration, since a full decomposition would be a tenth of a small job
        directions = np.linalg.qr(np.hstack([flat, weights @ (weights.T @ directions[:, 3:])])).Q
    return directions


def _plane(values: Doubles) -> Plane:
    # Without VNNI, x86 adds the products of rows 2k and 2k + 1 in 16 bits, so their sum must fit in a byte too.
    pairs = values[:-1:2] + values[1::2]
    peak = np.maximum(np.abs(values).max(axis=0), np.abs(pairs).max(axis=0))
    scale = (peak / _LIMIT).clip(1e-30).astype(np.float32)
    return Plane((values / scale).round().astype(np.int8), scale)
