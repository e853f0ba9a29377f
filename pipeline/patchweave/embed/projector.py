"""Computes `patch @ W + bias + position`, through 8-bit products where those are faster than float32.

Normalisation is folded into the weights, so pixels enter as exact uint8.
"""

import functools
import platform
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from patchweave.embed import graph
from patchweave.embed.patches import Bytes
from patchweave.embed.planes import Doubles, Planes, Shortcut, inverted_bytes, split
from patchweave.embed.positions import positions_for
from patchweave.embed.weights import Embedding, Floats
from patchweave.plan.profile import Patching

_TOLERANCE = 3e-4  # of a token's length: well under the promised error, because the probe only estimates it
_CHUNK_PATCHES = 256  # keeps the float32 intermediates in cache
_CACHED_PATCHES = 1024

_Step = Callable[[Bytes, Floats], NDArray[np.float16]]  # from patches, and their bias and positions


def cpu_has_8_bit_dot_product() -> bool:
    """Tell whether this CPU has VNNI, or the dot product that ARM servers and Apple's chips have."""
    if platform.machine() in ("aarch64", "arm64"):
        return True
    description = Path("/proc/cpuinfo")
    return description.exists() and "_vnni" in description.read_text()


class Projector:
    """Turns patches into tokens. Safe to call from several threads."""

    def __init__(self, embedding: Embedding, patching: Patching) -> None:
        mean, std = (np.tile(value, patching.patch_length // 3) for value in (patching.mean, patching.std))
        inverted = inverted_bytes(patching)
        mean, std = np.where(inverted, 1 - mean, mean), np.where(inverted, -std, std)
        self._inverter = inverted * np.uint8(255)
        weights = embedding.matrix / (255.0 * std[:, None])
        bias = (embedding.bias + (graph.CENTRE - 255 * mean) @ weights).astype(np.float32)
        planes = split(weights, patching)
        if planes.shortcut:
            self._step = _fine_where_needed(planes, planes.shortcut)
        else:  # without a dot product, two 8-bit products cost more than one in float32
            self._step = _both_planes(planes) if cpu_has_8_bit_dot_product() else _in_float32(weights)

        def offsets(rows: int, columns: int) -> Floats:
            positions = positions_for(embedding, rows, columns, patching.merge)
            return np.broadcast_to(bias, (rows * columns, len(bias))) if positions is None else positions + bias

        self._small_offsets = functools.lru_cache(maxsize=32)(offsets)
        self._large_offsets = functools.lru_cache(maxsize=1)(offsets)

    def project(self, patches: Bytes, rows: int, columns: int) -> NDArray[np.float16]:
        """Project one time step of channels-last patches."""
        offsets = (self._small_offsets if len(patches) <= _CACHED_PATCHES else self._large_offsets)(rows, columns)
        parts = (slice(start, start + _CHUNK_PATCHES) for start in range(0, len(patches), _CHUNK_PATCHES))
        chunks = [self._step(patches[part] ^ self._inverter, offsets[part]) for part in parts]
        return chunks[0] if len(chunks) == 1 else np.concatenate(chunks)


def _in_float32(weights: Doubles) -> _Step:
    run = graph.compile_graph(
        graph.constant("one", np.ones(1, np.float32))
        + graph.node("centred", "DequantizeLinear", "patches", "one", "centre")
        + graph.constant("weights", weights.astype(np.float32))
        + graph.node("sum", "Gemm", "centred", "weights", "offsets")
    )
    return lambda patches, offsets: run(patches, offsets)[0]


def _both_planes(planes: Planes) -> _Step:
    products = graph.product("coarse", planes.coarse) + graph.product("fine", planes.fine)
    run = graph.compile_graph(products + graph.node("sum", "Sum", "coarse", "fine", "offsets"))
    return lambda patches, offsets: run(patches, offsets)[0]


def _fine_where_needed(planes: Planes, shortcut: Shortcut) -> _Step:
    """Apply the shortcut and the coarse plane, and the fine plane only to patches whose error may be too large."""
    rough = graph.compile_graph(
        graph.product("coordinates", shortcut.basis)
        + graph.constant("mix", shortcut.mix)
        + graph.node("mixed", "Gemm", "coordinates", "mix", "offsets")
        + graph.product("coarse", planes.coarse)
        + graph.node("sum", "Add", "mixed", "coarse")
        + graph.product("probe", shortcut.probe),
        ("sum", "probe"),
    )
    refine = graph.compile_graph(graph.product("fine", planes.fine) + graph.node("sum", "Add", "fine", "offsets"))

    def step(patches: Bytes, offsets: Floats) -> NDArray[np.float16]:
        tokens, sums, probe = rough(patches, offsets)
        (unsure,) = np.nonzero(np.vecdot(probe, probe) > _TOLERANCE**2 * np.vecdot(sums, sums))
        if len(unsure):
            tokens[unsure] = refine(patches[unsure], sums[unsure])[0]
        return tokens

    return step
