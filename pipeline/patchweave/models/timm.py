"""Says a timm checkpoint's `pretrained_cfg` in the keys of transformers' configs."""

import math
import re
from typing import Any

from patchweave.errors import UsageError

_RESAMPLE = {"nearest": 0, "lanczos": 1, "bilinear": 2, "bicubic": 3, "box": 4}


def timm_configs(config: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the model and image processor configs that match timm's evaluation transform for this config.json."""
    given, architecture = config["pretrained_cfg"], str(config.get("architecture"))
    patch = re.search(r"_patch(\d+)_", architecture)
    if not patch or not architecture.startswith(("vit", "deit")):
        raise UsageError(f"timm's {architecture} is not a plain ViT, so it has no patch embedding to follow")
    _, height, width = given.get("input_size", (3, 224, 224))
    mode = given.get("crop_mode", "center")
    if mode not in ("center", "squash"):
        raise UsageError(f"timm's crop_mode {mode!r} is not supported; define a profile in YAML")
    scaled = [math.floor(side / (given.get("crop_pct") or 0.875)) for side in (height, width)]
    is_short_side = mode == "center" and height == width
    processor = {
        "size": {"shortest_edge": scaled[0]} if is_short_side else {"height": scaled[0], "width": scaled[1]},
        "do_center_crop": True,
        "crop_size": {"height": height, "width": width},
        "resample": _RESAMPLE.get(given.get("interpolation", "bicubic"), 2),
        "image_mean": given.get("mean", (0.485, 0.456, 0.406)),
        "image_std": given.get("std", (0.229, 0.224, 0.225)),
    }
    return {"model_type": "vit", "patch_size": int(patch[1]), "image_size": height}, processor
