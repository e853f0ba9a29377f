"""A checkpoint's configs, found where transformers looks for them, and what they say about pixels."""

import functools
import math
import os
import re
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from patchweave.errors import UsageError
from patchweave.models import hub
from patchweave.models.timm import timm_configs

Config = dict[str, Any]

_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 4: "box"}  # Pillow's numbering


class Checkpoint:
    """A folder, one of its files, or a hub name. A config is read when it is first needed, and is empty if absent."""

    def __init__(self, reference: str) -> None:
        self.reference = reference
        path = Path(reference).expanduser()
        self.folder = os.path.abspath(path.parent if path.is_file() else path) if path.exists() else reference
        is_own_config = path.is_file() and path.suffix == ".json" and path.name != "config.json"
        self._given_config = path.name if is_own_config else None

    @functools.cached_property
    def model(self) -> Config:
        model = hub.read_config(self.reference, "config.json")
        if "pretrained_cfg" in model:
            model, images = timm_configs(model)
            return model | {"image_processor": images}
        is_lone_file = not model and self.reference.endswith(".safetensors")
        return _sizes_of_weights(hub.require_file(self.reference, "model.safetensors")) if is_lone_file else model

    @property
    def model_type(self) -> str | None:
        return self.model.get("model_type")

    @property
    def vision(self) -> Config:
        return self.model.get("vision_config") or self.model

    @functools.cached_property
    def processor(self) -> Config:
        return hub.read_config(self.reference, "processor_config.json")

    @functools.cached_property
    def images(self) -> Config:
        """The image processor's settings. Those nested in the processor's config are the newer, and win."""
        if "image_processor" in self.model:
            return dict(self.model["image_processor"])
        if "vision_config" in self.model and not self._given_config and "image_processor" in self.processor:
            return dict(self.processor["image_processor"])
        config = hub.read_config(self.reference, self._given_config or "preprocessor_config.json") or self.processor
        return config.get("image_processor") or config

    @functools.cached_property
    def videos(self) -> Config:
        """The video processor's settings, which are the image processor's in a checkpoint that has none."""
        nested = self.processor.get("video_processor")
        return nested or hub.read_config(self.reference, "video_preprocessor_config.json") or self.images

    @functools.cached_property
    def tokenizer(self) -> Config:
        return hub.read_config(self.reference, "tokenizer_config.json")

    def token(self, name: str, usual: str) -> str:
        """Return the token that the tokenizer or the processor has under a name such as `image_token`."""
        return str(named_tokens(self.tokenizer).get(name) or self.processor.get(name) or usual)


def named_tokens(tokenizer_config: Config) -> dict[str, str]:
    """Return `eos_token` and the like."""
    groups = (tokenizer_config.get(key) for key in ("extra_special_tokens", "model_specific_special_tokens"))
    named = {key: value for group in groups if isinstance(group, dict) for key, value in group.items()}
    named |= {key: value for key, value in tokenizer_config.items() if key.endswith("_token")}
    texts = {key: value.get("content") if isinstance(value, dict) else value for key, value in named.items()}
    return {key: text for key, text in texts.items() if isinstance(text, str)}


def sides_of(size: Any) -> Config:
    """Return a processor's `size` as a dict, which older configs give as one number."""
    return given(size) if isinstance(size, dict) else given({"height": size, "width": size})


def given(values: Config) -> Config:
    return {name: value for name, value in values.items() if value is not None}


def look_of(processor: Config) -> Config:
    """Return the profile's `filter`, `mean` and `std` that a processor's settings give."""
    look = {"mean": processor.get("image_mean"), "std": processor.get("image_std")}
    if processor.get("do_normalize") is False:
        look = {"mean": 0, "std": 1}
    # We always divide by 255, so another factor goes into the mean and the deviation.
    factor = 255 * (1 if processor.get("do_rescale") is False else processor.get("rescale_factor") or 1 / 255)
    factor = 1 if math.isclose(factor, 1) else factor
    channels = {name: value if isinstance(value, list | tuple) else [value] * 3 for name, value in given(look).items()}
    look = {name: [value / factor for value in values] for name, values in channels.items()}
    return look | given({"filter": _FILTERS.get(processor.get("resample", -1), processor.get("resample"))})


def fixed_size_of(processor: Config, vision: Config) -> Config:
    """Return the fields of a `Fixed` rule that a processor's resize and crop give."""
    size = processor.get("size") or vision.get("image_size")
    sides = sides_of(size)
    if processor.get("do_center_crop") and processor.get("crop_size"):
        crop = sides_of(processor["crop_size"])
        short = size if isinstance(size, int) else sides.get("shortest_edge")
        scaled = [short] if short else [sides.get("width"), sides.get("height")]
        return given({"fit": "crop", "scaled": scaled, "width": crop.get("width"), "height": crop.get("height")})
    if "shortest_edge" in sides:
        return {"fit": "crop", "scaled": []} | dict.fromkeys(("width", "height"), sides["shortest_edge"])
    fit = "stretch" if "size" in processor else None
    return given({"width": sides.get("width"), "height": sides.get("height"), "fit": fit})


def _sizes_of_weights(path: Path) -> Config:
    """Work out the patch and image size of a lone .safetensors file from its shapes, under config.json's keys."""
    try:
        with safe_open(path, "np") as file:
            shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise UsageError(f"{path} is not a readable safetensors checkpoint: {error}") from None
    kernels = [(name, shape) for name, shape in shapes.items() if len(shape) == 4 and shape[1] == 3]
    tables = [name for name in shapes if re.search("pos(ition)?_embed", name)]
    if not kernels or not tables:
        return {}
    name, (width, _, _, patch) = kernels[0]
    table = max(tables, key=lambda other: len(os.path.commonprefix([name, other])))  # noqa: RUF071
    return {"patch_size": patch, "image_size": patch * math.isqrt(math.prod(shapes[table]) // width)}
