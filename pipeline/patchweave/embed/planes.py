"""Splits a patch embedding into parts that 8-bit products can apply to exact pixels.

The weights are a coarse plane and a fine one for what that leaves over. Where a few directions hold most of them, as in
ViT, `basis @ mix` takes those first. The coarse plane is then rounded so that its errors cancel on pictures, and most
patches can do without the fine plane.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from patchweave.embed.weights import Floats
from patchweave.plan.profile import Patching

# In double precision, so that the order of a threaded sum cannot change how a weight is rounded.
Doubles = NDArray[np.float64]

_LIMIT = 127
_BASIS_SHARE = 1 / 8  # of the directions, which costs under half as much as a plane
_MOST_LEFT = 0.35  # if they leave more of the weights' norm, too many patches need the fine plane anyway
_LONGEST_PATCH = 1536  # the work of rounding grows with its cube, and would slow the start of a job
_GRAIN = 1e-5  # as a share of a picture's variance
_PROBES = 16
_BLOCK_ROWS = 32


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
    probe: Plane  # estimates what the fine plane would add


@dataclass(frozen=True, slots=True, eq=False)
class Planes:
    coarse: Plane
    fine: Plane
    shortcut: Shortcut | None


def inverted_bytes(patching: Patching) -> NDArray[np.bool_]:
    """Mark the bytes of a patch that enter as 255 - x. Neighbouring weights then differ in sign, for a finer scale."""
    return np.resize([False, True], patching.patch_length)


def split(weights: Doubles, patching: Patching) -> Planes:
    """Split (patch_length, width) weights, for channels-last patches with `inverted_bytes`, into 8-bit planes."""
    if len(weights) <= _LONGEST_PATCH:
        basis = _plane(_strongest_directions(weights))
        spanning = basis.values
        outside = weights - spanning @ (np.linalg.solve(spanning.T @ spanning, spanning.T) @ weights)
        if np.linalg.norm(outside) < _MOST_LEFT * np.linalg.norm(weights):
            return _with_shortcut(weights, basis, outside, _picture_covariance(patching))
    coarse = _plane(weights)
    return Planes(coarse, _plane(weights - coarse.values), None)


def _with_shortcut(weights: Doubles, basis: Plane, outside: Doubles, covariance: Doubles) -> Planes:
    spanning = basis.values
    shared = spanning.T @ covariance
    predictor = np.linalg.solve(shared @ spanning, shared)  # of a picture's patch, from its place in the basis
    coarse = _diffused_plane(outside, covariance - shared.T @ predictor)
    # Fitted after rounding, so that it also makes up for the rounding errors that the basis can predict.
    rest = weights - coarse.values
    mix = predictor @ rest
    fine = _plane(rest - spanning @ mix)
    return Planes(coarse, fine, Shortcut(basis, mix.astype(np.float32), _probe(fine)))


def _probe(fine: Plane) -> Plane:
    """Pick a few columns, scaled so that their product with a patch is about as long as that of all columns."""
    steps = fine.steps[:, np.argsort(fine.scale, kind="stable")[-_PROBES:]]
    scale = np.linalg.norm(fine.values) / np.linalg.norm(steps).clip(1)
    return Plane(steps, np.full(steps.shape[1], scale, np.float32))


def _strongest_directions(weights: Doubles) -> Doubles:
    """Find orthonormal columns that span most of the weights."""
    count = 16 * round(min(weights.shape) * _BASIS_SHARE / 16)  # products take 16 columns at a time
    directions = weights[:, :count]
    for _ in range(2):  # power iteration, since a full decomposition would be a tenth of a small job
        directions = np.linalg.qr(weights @ (weights.T @ directions)).Q
    return directions


def _picture_covariance(patching: Patching) -> Doubles:
    """Model how alike the bytes of a picture's patch are. A poor guess here costs time, never accuracy."""
    y, x = np.indices((patching.temporal, patching.patch, patching.patch))[1:].reshape(2, -1)
    places = 0.95 ** np.hypot(y[:, None] - y, x[:, None] - x) ** 1.2
    signs = np.where(inverted_bytes(patching), -1.0, 1.0)
    return np.asarray(np.kron(places, 1 + 0.03 * np.eye(3)) * np.outer(signs, signs) + _GRAIN * np.eye(len(signs)))


def _diffused_plane(values: Doubles, covariance: Doubles) -> Plane:
    """Round the weights row by row, so that each row makes up for the errors of the pixels that it predicts."""
    scale = _scale(values) * np.float32(1.02)  # room for what is passed on
    factor = np.linalg.cholesky(covariance[::-1, ::-1] + _GRAIN * np.eye(len(values)))
    shares = np.ascontiguousarray((factor / factor.diagonal()).T[::-1, ::-1])  # [i, j]: of row j's error, for row i
    exact = values / scale
    steps, errors = np.zeros_like(exact), np.zeros_like(exact)
    for first in range(0, len(exact), _BLOCK_ROWS):
        block = slice(first, first + _BLOCK_ROWS)
        for row, wanted in enumerate(exact[block] + shares[block, :first] @ errors[:first], first):
            wanted += shares[row, first:row] @ errors[first:row]
            partner = steps[row - 1] if row % 2 else 0
            steps[row] = wanted.round().clip(-_LIMIT - np.minimum(partner, 0), _LIMIT - np.maximum(partner, 0))
            errors[row] = exact[row] - steps[row]
    return Plane(steps.astype(np.int8), scale)


def _plane(values: Doubles) -> Plane:
    scale = _scale(values)
    return Plane((values / scale).round().astype(np.int8), scale)


def _scale(values: Doubles) -> Floats:
    # Without VNNI, x86 adds the products of rows 2k and 2k + 1 in 16 bits, so their sum must fit in a byte too.
    pairs = values[:-1:2] + values[1::2]
    peak = np.maximum(np.abs(values).max(axis=0), np.abs(pairs).max(axis=0))
    return np.asarray((peak / _LIMIT).clip(1e-30), np.float32)
