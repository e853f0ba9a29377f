"""Position embeddings for any grid, interpolated as each family's own code does with torch."""

import numpy as np

from patchweave.embed.patches import in_patch_order
from patchweave.embed.weights import Embedding, Floats, Interpolation, seeded_positions


def positions_for(embedding: Embedding, rows: int, columns: int, merge: int) -> Floats | None:
    """Return (rows * columns, width) in patch order, or None for a model without position embeddings."""
    width = len(embedding.bias)
    table = embedding.positions
    if embedding.seed is not None:
        table = seeded_positions(rows * columns, width, embedding.seed).reshape(rows, columns, width)
    if table is None:
        return None
    if table.shape[:2] != (rows, columns):
        down = _resampling(table.shape[0], rows, embedding.interpolation)
        across = _resampling(table.shape[1], columns, embedding.interpolation)
        table = across @ np.tensordot(down, table, 1)
    return np.ascontiguousarray(in_patch_order(table, merge))


def _resampling(source: int, target: int, interpolation: Interpolation) -> Floats:
    """Return the (target, source) matrix that resamples one axis."""
    scale = source / target
    centres = (np.arange(target) + 0.5) * scale - 0.5
    if interpolation == "bicubic":
        taps = np.floor(centres)[:, None] + np.arange(-1, 3)
        gap = np.abs(taps - centres[:, None])
        cubic = np.where(gap <= 1, (1.25 * gap - 2.25) * gap**2 + 1, ((-0.75 * gap + 3.75) * gap - 6) * gap + 3)
        weights = np.zeros((target, source))
        np.add.at(weights, (np.arange(target)[:, None], taps.clip(0, source - 1).astype(int)), cubic)
    elif interpolation == "bicubic-antialias":  # Pillow's kernel, widened when shrinking
        gap = np.abs(np.arange(source) - centres[:, None]) / max(1, scale)
        weights = np.where(gap <= 1, (1.5 * gap - 2.5) * gap**2 + 1, ((-0.5 * gap + 2.5) * gap - 4) * gap + 2) * (
            gap < 2
        )
        weights /= weights.sum(axis=1, keepdims=True)
    else:
        corners = interpolation == "bilinear-corners"
        centres = np.linspace(0, source - 1, target) if corners else centres
        weights = np.maximum(0, 1 - np.abs(np.arange(source) - centres[:, None]) / (1 if corners else max(1, scale)))
        weights /= weights.sum(axis=1, keepdims=True)
    return weights.astype(np.float32)
