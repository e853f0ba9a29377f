"""`patch @ W + bias + position`, as two 8-bit products.

Normalisation is folded into the weights, so pixels enter as exact uint8. The weights are a coarse plane and a fine
one for what that leaves over, which together err about as much as rounding the result to float16.
"""

import functools
import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchweave.embed.graph import projection_model
from patchweave.embed.patches import Bytes
from patchweave.embed.positions import positions_for
from patchweave.embed.weights import Embedding, Floats
from patchweave.errors import UsageError
from patchweave.plan.profile import Patching

# Without VNNI, x86 adds two products in 16 bits, and 2 * 255 * 64 is the most that cannot saturate.
_PLANE_LIMIT = 64
_CHUNK_PATCHES = 256  # keeps the float32 intermediates in cache
_CACHED_PATCHES = 1024


def refuse_overflow(embedding: Embedding, patching: Patching) -> None:
    """Bounding the weights once is cheaper than checking every token."""
    largest_input = max(max(mean, 1 - mean) / std for mean, std in zip(patching.mean, patching.std, strict=True))
    position = 0 if embedding.positions is None else 2 * np.abs(embedding.positions).max()
    bound = largest_input * np.abs(embedding.matrix).sum(axis=0) + np.abs(embedding.bias) + position
    if not (bound < np.finfo(np.float16).max).all():
        raise UsageError("these weights are not finite, or could give tokens past float16; use --store patches")


class Projector:
    """Safe to call from several threads."""

    def __init__(self, embedding: Embedding, patching: Patching) -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime

        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = settings.inter_op_num_threads = 1
        settings.log_severity_level = 3
        model = projection_model(_planes(embedding, patching))
        self._session = onnxruntime.InferenceSession(model, settings, providers=["CPUExecutionProvider"])
        self._positions = functools.partial(positions_for, embedding, merge=patching.merge)
        self._small_positions = functools.lru_cache(maxsize=32)(self._positions)
        self._large_positions = functools.lru_cache(maxsize=1)(self._positions)

    def project(self, patches: Bytes, rows: int, columns: int) -> NDArray[np.float16]:
        """One time step of channels-last patches."""
        positions = (self._small_positions if len(patches) <= _CACHED_PATCHES else self._large_positions)(rows, columns)
        chunks = []
        for start in range(0, len(patches), _CHUNK_PATCHES):
            part = slice(start, start + _CHUNK_PATCHES)
            added: Floats = np.zeros(1, np.float32) if positions is None else positions[part]
            chunks += self._session.run(None, {"patches": patches[part], "positions": added})
        return np.asarray(chunks[0] if len(chunks) == 1 else np.concatenate(chunks))


def _planes(embedding: Embedding, patching: Patching) -> dict[str, NDArray[Any]]:
    mean, std = (np.tile(value, patching.patch_length // 3)[:, None] for value in (patching.mean, patching.std))
    weights = embedding.matrix / (255 * std)
    scale = (np.abs(weights).max(axis=0) / _PLANE_LIMIT).clip(1e-30).astype(np.float32)
    steps = weights / scale
    coarse = steps.round()
    fine = ((steps - coarse) * 2 * _PLANE_LIMIT).round()
    # The mean leaves through the rounded weights, so that their error meets centred pixels and not raw ones.
    bias = embedding.bias - (255 * mean * (coarse + fine / (2 * _PLANE_LIMIT))).sum(axis=0) * scale
    return {
        "coarse": coarse.astype(np.int8),
        "fine": fine.astype(np.int8),
        "coarse_scale": scale,
        "fine_scale": scale / np.float32(2 * _PLANE_LIMIT),
        "bias": bias.astype(np.float32),
        "one": np.ones(1, np.float32),
    }
