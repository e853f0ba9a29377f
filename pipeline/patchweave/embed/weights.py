"""A checkpoint's patch and position embeddings, read without torch, and the seeded stand-in for them."""

import hashlib
import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from patchweave.embed.weight_files import WeightFiles
from patchweave.errors import UsageError
from patchweave.models import hub
from patchweave.plan.profile import Patching

Floats = NDArray[np.float32]
Interpolation = Literal["bicubic", "bicubic-antialias", "bilinear-antialias", "bilinear-corners"]

SEEDED = "seeded"
_A, _C = np.uint64(6364136223846793005), np.uint64(1442695040888963407)
# How the patch embedding's name ends, and the names that positions may have under the same prefix.
_FAMILIES = {
    "patch_embeddings.projection.weight": ("position_embeddings",),  # ViT, DINOv2
    "patch_embedding.weight": ("position_embedding.weight",),  # CLIP, SigLIP
    "patch_embed.proj.weight": ("pos_embed.weight", "pos_embed"),  # Qwen, timm
}


@dataclass(frozen=True, slots=True, eq=False)
class Embedding:
    matrix: Floats  # (patch_length, width), its rows in the order frame, y, x, channel
    bias: Floats
    positions: Floats | None = None  # (side, side, width)
    interpolation: Interpolation = "bicubic"
    seed: int | None = None  # positions come from the seeded formula

    @property
    def sha256(self) -> str:
        arrays = (self.matrix, self.bias, self.positions)
        digest = hashlib.sha256(b"".join(array.tobytes() for array in arrays if array is not None))
        if self.interpolation == "bicubic-antialias":  # the one choice that these arrays do not imply
            digest.update(self.interpolation.encode())
        return digest.hexdigest()


def seeded_embedding(patching: Patching, width: int, seed: int) -> Embedding:
    # Step k of s -> s*A + C is s*A^k + C*(1 + A + ... + A^(k-1)). Arrays of uint64 wrap as the formula does.
    powers = np.cumprod(np.full(patching.patch_length * width, _A))
    start = np.array([seed], np.uint64) * _A + _C
    states: NDArray[Any] = start * powers + _C * (np.cumsum(powers) - powers + np.uint64(1))
    matrix = ((states >> np.uint64(40)) / 2**24 - 0.5).astype(np.float32).reshape(-1, width)
    return Embedding(_channels_last(matrix.T, patching), np.zeros(width, np.float32), seed=seed)


def seeded_positions(count: int, width: int, seed: int) -> Floats:
    position, dimension = (np.arange(1, stop + 1, dtype=np.uint64) for stop in (count, width))
    mixed = (position[:, None] * np.uint64(911) + dimension * np.uint64(2749) + np.uint64(seed)) * _A
    return np.asarray((mixed >> np.uint64(40)) / 2**24 * 0.2 - 0.1, np.float32)


def read_embedding(reference: str, patching: Patching) -> Embedding:
    weights = WeightFiles(reference)
    kernel, bias, table, table_name = _read_tensors(weights)
    has_registers = any(name.endswith(("register_tokens", "reg_token")) for name in weights.names)
    width = len(kernel)
    if kernel.size != width * patching.patch_length:
        side = kernel.shape[-1] if kernel.ndim > 2 else math.isqrt(kernel.shape[-1] // 3)
        raise UsageError(
            f"{reference} has patches of shape {kernel.shape[1:]}, not {patching.temporal} x {patching.patch} px. "
            f"Use --patch {side}, or --weights seeded or --store patches for another patch size."
        )
    is_linear = kernel.ndim == 2
    matrix = kernel.T.copy() if is_linear else _channels_last(kernel, patching, "channels-first")
    positions = None
    if table is not None:
        side = math.isqrt(len(table := table.reshape(-1, width)))
        if len(table) - side**2 > (8 if has_registers else 2):
            raise UsageError(f"the {len(table)} positions of {reference} do not make a square grid")
        positions = table[-(side**2) :].reshape(side, side, width)  # class and register tokens come first
    interpolation: Interpolation = "bilinear-antialias" if is_linear else "bicubic"
    if table_name.endswith("pos_embed.weight"):
        interpolation = "bilinear-corners"
    elif has_registers or (table_name == "pos_embed" and "pretrained_cfg" in hub.read_config(reference, "config.json")):
        interpolation = "bicubic-antialias"  # DINOv2 with registers, and timm
    return Embedding(matrix, np.zeros(width, np.float32) if bias is None else bias, positions, interpolation)


def _channels_last(kernel: Floats, patching: Patching, order: str | None = None) -> Floats:
    """Reorder a kernel as a matrix for channels-last patches, which is how pixels are decoded."""
    if (order or patching.order) == "channels-first":
        kernel = kernel.reshape(len(kernel), 3, -1).swapaxes(1, 2)
    return np.ascontiguousarray(kernel.reshape(len(kernel), -1).T)


def _read_tensors(weights: WeightFiles) -> tuple[Floats, Floats | None, Floats | None, str]:
    """Return the patch embedding's kernel and bias, and the table of positions with its name."""

    def read(name: str) -> Floats | None:
        return weights.read(name) if name in weights.names else None

    for ending, position_endings in _FAMILIES.items():
        for name in (name for name in weights.names if name.endswith(ending)):
            tables = (name.removesuffix(ending) + other for other in position_endings)
            table_name = next((table for table in tables if table in weights.names), "")
            return weights.read(name), read(name.removesuffix("weight") + "bias"), read(table_name), table_name
    raise UsageError(f"{weights.reference} has no ViT, DINOv2, CLIP, SigLIP or Qwen patch embedding")


def refuse_overflow(embedding: Embedding, patching: Patching) -> None:
    """Refuse weights that could give a token past float16. That is cheaper than checking every token."""
    largest_input = max(max(mean, 1 - mean) / std for mean, std in zip(patching.mean, patching.std, strict=True))
    position = 0 if embedding.positions is None else 2 * np.abs(embedding.positions).max()
    bound = largest_input * np.abs(embedding.matrix).sum(axis=0) + np.abs(embedding.bias) + position
    if not (bound < np.finfo(np.float16).max).all():
        raise UsageError("these weights are not finite, or could give tokens past float16; use --store patches")
