"""Batches as the keyword arguments of particular models' `forward`."""

import itertools
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from patchweave.embed.patches import normalised, unpatchify
from patchweave.errors import UsageError
from patchweave.loading.batches import Batch, with_stored_rows
from patchweave.sequence.assemble import TokenType
from patchweave.sequence.attachment import dense_mask
from patchweave.shards.description import Description
from patchweave.stores.table import STORES

Preset = Literal["idefics", "open-flamingo", "qwen2-vl", "llava", "causal-lm"]

_BLOCKED = np.float32(-65_504)  # finite in every float type that a model may cast the mask to


def causal_mask(segment_ids: NDArray[np.integer]) -> NDArray[np.float32]:
    """(rows, 1, length, length), additive: the one form that keeps samples apart under SDPA and eager attention."""
    same = segment_ids[:, :, None] == segment_ids[:, None, :]
    return np.where(same & np.tri(segment_ids.shape[1], dtype=bool), np.float32(0), _BLOCKED)[:, None]


def model_inputs(batch: Batch, description: Description, preset: str | None = None) -> Batch:
    """The keyword arguments of `forward`, for a batch whose items are under `media`."""
    return PRESETS[str(preset)](with_stored_rows(batch, description.open_store()), description)


def refuse_mismatch(preset: str | None, description: Description, packs: bool) -> None:
    if preset not in PRESETS:
        raise UsageError(f"preset {preset!r} is unknown; choose from {', '.join(PRESETS)}")
    layout = "cross" if preset in ("idefics", "open-flamingo") else "inline"
    stores = [name for name, store in STORES.items() if store.has_pixels != (preset == "causal-lm")]
    if description.layout != layout or description.store not in stores:
        raise UsageError(
            f"the {preset} preset needs a dataset built with --layout {layout} and --store {' or '.join(stores)}"
        )
    if (preset == "qwen2-vl") != description.mrope and preset != "causal-lm":
        raise UsageError(f"the {preset} preset does not suit a dataset built for {description.model}")
    if preset == "open-flamingo" and packs:
        raise UsageError(
            "OpenFlamingo works out attachment from the ids and would leak between packed samples; use pack=False"
        )


def _text(batch: Batch) -> Batch:
    segments = batch["segment_ids"]
    mask = causal_mask(segments) if segments.max() > 1 else (segments > 0).astype(np.int64)
    return {name: batch[name] for name in ("input_ids", "labels", "position_ids")} | {"attention_mask": mask}


def _pictures(batch: Batch, description: Description) -> list[NDArray[np.float32]]:
    """For each item, normalised (frames, 3, height, width)."""
    patching = description.patching
    values: Any = normalised(batch["patches"], patching)
    spans = itertools.pairwise(batch["item_offsets"].tolist())
    return [
        unpatchify(values[start:stop], tuple(grid), patching).transpose(0, 3, 1, 2)  # type: ignore[misc]
        for (start, stop), grid in zip(spans, batch["item_grids"].tolist(), strict=True)
    ]


def _slots(batch: Batch, description: Description) -> NDArray[np.float32]:
    """(rows, items, frames, 3, height, width), with zeros in unused slots and at least one slot."""
    pictures = _pictures(batch, description)
    geometry = description.settings["size"][0]
    size = pictures[0].shape[2:] if pictures else (geometry["height"], geometry["width"])
    counts = (batch["item_numbers"].max(initial=1), batch["item_grids"][:, 0].max(initial=1))
    slots = np.zeros((len(batch["input_ids"]), *counts, 3, *size), np.float32)
    for row, number, picture in zip(batch["item_rows"], batch["item_numbers"], pictures, strict=True):
        slots[row, number - 1, : len(picture)] = picture
    return slots


def _idefics(batch: Batch, description: Description) -> Batch:
    slots = _slots(batch, description)
    if slots.shape[2] > 1:
        raise UsageError("IDEFICS takes no videos; build with --frames 1, or leave them out")
    mask = dense_mask(batch["attachment"], slots.shape[1])
    return _text(batch) | {"pixel_values": slots[:, :, 0], "image_attention_mask": mask}


def _open_flamingo(batch: Batch, description: Description) -> Batch:
    text = _text(batch)
    return {"vision_x": _slots(batch, description), "lang_x": text["input_ids"]} | {
        n: text[n] for n in ("attention_mask", "labels")
    }


def _llava(batch: Batch, description: Description) -> Batch:
    pictures = _pictures(batch, description)
    return _text(batch) | ({"pixel_values": np.concatenate(pictures)} if pictures else {})


def _qwen2_vl(batch: Batch, description: Description) -> Batch:
    arguments = _text(batch)
    arguments["position_ids"] = np.concatenate([batch["position_ids"][None], batch["mrope_position_ids"]])
    ids, is_visual = batch["input_ids"], batch["token_types"] == TokenType.visual
    arguments["mm_token_type_ids"] = is_visual * (1 + (ids == description.control_ids["video"]))
    patch_is_video = np.repeat(batch["item_is_video"], np.diff(batch["item_offsets"]))
    for is_video, values, grids in (
        (False, "pixel_values", "image_grid_thw"),
        (True, "pixel_values_videos", "video_grid_thw"),
    ):
        if (chosen := batch["item_is_video"] == is_video).any():
            arguments[values] = normalised(batch["patches"][patch_is_video == is_video], description.patching)
            arguments[grids] = batch["item_grids"][chosen]
    return arguments


def _causal_lm(batch: Batch, description: Description) -> Batch:
    """`patchweave.loading.pytorch.with_inputs_embeds` finishes this, since it needs the model's own layers."""
    visual = batch[description.store]
    merged = visual.reshape(-1, visual.shape[1] * description.patching.merge**2)
    return _text(batch) | {"visual_embeds": merged, "visual_mask": batch["token_types"] == TokenType.visual}


PRESETS: dict[str, Callable[[Batch, Description], Batch]] = {
    "idefics": _idefics,
    "open-flamingo": _open_flamingo,
    "qwen2-vl": _qwen2_vl,
    "llava": _llava,
    "causal-lm": _causal_lm,
}
