"""Batches as the keyword arguments of a model's `forward`."""

from collections.abc import Sequence
from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray

from patchweave.errors import UsageError
from patchweave.loading.batches import NO_LOSS, Batch
from patchweave.models.families import FAMILIES
from patchweave.models.family import Family
from patchweave.models.pixels import Visual, write_pictures
from patchweave.sequence.assemble import TokenType
from patchweave.sequence.attachment import dense_mask
from patchweave.shards.description import Description
from patchweave.stores.table import STORES

Preset = Literal["idefics", "open-flamingo", "qwen2-vl", "llava", "causal-lm"]

_BLOCKED = np.float32(-65_504)  # finite in every float type that a model may cast the mask to
_PRESET_FAMILIES = {"qwen2-vl": "qwen2-vl", "llava": "llava-1.5"}
_LENGTHS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
_BY_POSITION = ("input_ids", "labels", "position_ids", "segment_ids", "token_types", "mrope_position_ids")


def model_inputs(batch: Batch, description: Description, preset: str | None = None) -> Batch:
    """Return NumPy arrays and plain values for the dataset's own model, or for the one that a preset names."""
    if family := _family_of(description, preset):
        return _for_family(batch, description, family)
    return _OTHERS[preset or _usual_preset(description)](batch, description)


def refuse_mismatch(preset: str | None, description: Description, packs: bool) -> None:
    """Raise UsageError if the dataset cannot give that model's arguments."""
    if preset is not None and preset not in get_args(Preset):
        raise UsageError(f"preset {preset!r} is unknown; choose from {', '.join(get_args(Preset))}")
    store, name = description.open_store(), preset or _usual_preset(description)
    if _family_of(description, preset) and description.feature_levels:
        return
    layout = "cross" if name in ("idefics", "open-flamingo") else "inline"
    stores = [store_name for store_name, kind in STORES.items() if kind.has_pixels != (name == "causal-lm")]
    if description.layout != layout or store.name not in stores:
        raise UsageError(
            f"the {name} preset needs a dataset built with --layout {layout} and --store {' or '.join(stores)}"
        )
    is_other_family = preset == "llava" and description.family not in (None, "llava-1.5")
    if name != "causal-lm" and ((name == "qwen2-vl") != description.mrope or is_other_family):
        raise UsageError(f"the {name} preset does not suit a dataset built for {description.model}")
    if name == "open-flamingo" and packs:
        raise UsageError(
            "OpenFlamingo works out attachment from the ids and would leak between packed samples; use pack=False"
        )


def causal_mask(segment_ids: NDArray[np.integer]) -> NDArray[np.float32]:
    """Return (rows, 1, length, length), additive: the one form that keeps samples apart under SDPA and eager."""
    same = segment_ids[:, :, None] == segment_ids[:, None, :]
    return np.where(same & np.tri(segment_ids.shape[1], dtype=bool), np.float32(0), _BLOCKED)[:, None]


def _usual_preset(description: Description) -> str:
    if description.layout == "cross":
        return "idefics" if description.settings["markers"]["around"] else "open-flamingo"
    if not description.open_store().has_pixels and not description.feature_levels:
        return "causal-lm"
    return "qwen2-vl" if description.mrope else "llava"


def _family_of(description: Description, preset: str | None) -> Family | None:
    named = _PRESET_FAMILIES.get(preset or _usual_preset(description))
    return FAMILIES[description.family or named] if named else None


def _for_family(batch: Batch, description: Description, family: Family) -> Batch:
    items, geometry = batch["media"], description.settings["size"][0]
    stand_ins = [] if description.feature_levels else family.stand_ins(items, geometry)
    if not items:
        vision = {}
    elif description.feature_levels:
        vision = {"mm_encoder_outputs": family.feature_inputs(items, description.feature_levels)}
    else:
        row_items = np.bincount(batch["item_rows"], minlength=len(batch["input_ids"])).tolist()
        vision = family.vision_inputs(items, description.patching, geometry, row_items)
    if any(stand_ins):
        batch = _unpacked(_with_stand_ins(batch, stand_ins, description.control_ids), description.control_ids["pad"])
    elif not family.can_pack and batch["segment_ids"].max() > 1:
        batch = _unpacked(batch, description.control_ids["pad"])
    # Positions that start again keep packed samples apart, but only with no mask and no cache.
    arguments = _text(batch, dense=False) | {"use_cache": False}
    if family.can_pack and not (family.hands_options_to_vision and vision and not description.feature_levels):
        arguments |= {name: batch[name] for name in _LENGTHS if name in batch}
    if description.mrope:
        arguments["position_ids"] = np.concatenate([batch["position_ids"][None], batch["mrope_position_ids"]])
    is_visual = batch["token_types"] == TokenType.visual
    is_image = is_visual & (batch["input_ids"] == description.control_ids["image"])
    return arguments | family.text_inputs(is_image, is_visual & ~is_image) | vision


def _text(batch: Batch, dense: bool) -> Batch:
    """Return the text's arguments. A packed row gets a mask only if `dense`, since its size is the row's squared."""
    segments = batch["segment_ids"]
    arguments = {name: batch[name] for name in ("input_ids", "labels", "position_ids")}
    if segments.max() <= 1:
        return arguments | {"attention_mask": (segments > 0).astype(np.int64)}
    return arguments | ({"attention_mask": causal_mask(segments)} if dense else {})


def _regathered(batch: Batch, places: Sequence[NDArray[np.integer]], pad_id: int) -> Batch:
    """Lay the text out again, given for each new row its positions in the flattened batch; -1 makes padding."""
    table = np.full((len(places), max(map(len, places))), -1)
    for row, own in zip(table, places, strict=True):
        row[: len(own)] = own
    fills = {"input_ids": pad_id, "labels": NO_LOSS}
    flat = {name: batch[name].reshape(*batch[name].shape[:-2], -1) for name in _BY_POSITION if name in batch}
    return {name: np.where(table < 0, fills.get(name, 0), values[..., table]) for name, values in flat.items()}


def _unpacked(batch: Batch, pad_id: int) -> Batch:
    """Give each sample a row of its own."""
    used = np.flatnonzero(batch["segment_ids"])
    rows = _regathered(batch, np.split(used, np.flatnonzero(batch["position_ids"].flat[used] == 0)[1:]), pad_id)
    return rows | {"segment_ids": rows["segment_ids"].clip(max=1)}


def _with_stand_ins(batch: Batch, counts: list[int], control_ids: dict[str, int]) -> Batch:
    """Put that many video placeholders before each item, in segment -1, which the attention mask hides."""
    places = np.arange(batch["input_ids"].size).reshape(batch["input_ids"].shape)
    starts = batch["item_starts"].repeat(counts)
    item_rows = batch["item_rows"].repeat(counts)
    longer = [np.insert(own, starts[item_rows == row], -1) for row, own in enumerate(places)]
    rows = _regathered(batch, longer, control_ids["pad"])
    for row, own in enumerate(longer):
        for name, value in (("input_ids", control_ids["video"]), ("segment_ids", -1), ("position_ids", 1)):
            rows[name][row, np.flatnonzero(own < 0)] = value
    return rows


def _slots(batch: Batch, description: Description) -> NDArray[np.float32]:
    """Return (rows, items, frames, 3, height, width), with zeros in unused slots and at least one slot."""
    items: list[Visual] = batch["media"]
    geometry, patch = description.settings["size"][0], description.patching.patch
    size = [patch * side for side in items[0].grid[1:]] if items else (geometry["height"], geometry["width"])
    counts = (batch["item_numbers"].max(initial=1), max((item.grid[0] for item in items), default=1))
    slots = np.zeros((len(batch["input_ids"]), *counts, 3, *size), np.float32)
    for row, number, item in zip(batch["item_rows"], batch["item_numbers"], items, strict=True):
        write_pictures(item, description.patching, slots[row, number - 1])
    return slots


def _idefics(batch: Batch, description: Description) -> Batch:
    slots = _slots(batch, description)
    if slots.shape[2] > 1:
        raise UsageError("IDEFICS takes no videos; build with --frames 1, or leave them out")
    mask = dense_mask(batch["attachment"], slots.shape[1])
    return _text(batch, dense=True) | {"pixel_values": slots[:, :, 0], "image_attention_mask": mask}


def _open_flamingo(batch: Batch, description: Description) -> Batch:
    text = _text(batch, dense=True)
    kept = {name: text[name] for name in ("attention_mask", "labels")}
    return {"vision_x": _slots(batch, description), "lang_x": text["input_ids"]} | kept


def _causal_lm(batch: Batch, description: Description) -> Batch:
    """Leave the rest to `with_inputs_embeds`, which has the model's layers. The model is unknown, so it gets a mask."""
    visual = np.concatenate([np.zeros((0, description.width), np.float16), *(item.tokens for item in batch["media"])])
    block = 1 if description.feature_levels else description.patching.merge**2
    is_visual = batch["token_types"] == TokenType.visual
    if len(visual) != block * is_visual.sum():
        raise UsageError(
            f"the causal-lm preset needs a position for each stored token, which {description.model} lacks"
        )
    embeds = visual.reshape(-1, visual.shape[1] * block)
    return _text(batch, dense=True) | {"visual_embeds": embeds, "visual_mask": is_visual}


_OTHERS = {"idefics": _idefics, "open-flamingo": _open_flamingo, "causal-lm": _causal_lm}
