"""Profiles changed by a YAML definition, a checkpoint's configs or the user's flags."""

from typing import Any

import msgspec
from msgspec.structs import replace

from patchweave.config.settings import DatasetSettings
from patchweave.errors import UsageError
from patchweave.models.catalogue import PROFILES
from patchweave.plan import geometry as rules
from patchweave.plan.profile import Profile

Config = dict[str, Any]

_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 4: "box"}  # Pillow's numbering
# A word in the configs' type names, most particular first, and the profile that it selects.
_FAMILIES = (
    ("qwen3", "qwen3-vl"), ("qwen25", "qwen2.5-vl"), ("qwen2vl", "qwen2-vl"), ("siglip2", "siglip2-naflex"),
    ("llavaonevision", "llava-onevision"), ("llavanext", "llava-next"), ("pixtral", "pixtral"),
    ("llava", "llava-1.5"), ("internvl", "internvl3"), ("gotocr", "internvl3"), ("gemma3", "gemma3"),
    ("idefics3", "smolvlm"), ("smolvlm", "smolvlm"), ("ideficsimage", "idefics"),
    ("vit", "vit-b16"), ("dinov2", "vit-b16"), ("bit", "vit-b16"),
    ("clip", "vit-b16"), ("siglip", "vit-b16"),
)  # fmt: skip


def builtin(name: str) -> Profile:
    if name.lower() not in PROFILES:
        raise UsageError(f"model {name!r} is not a profile, a file or a checkpoint. Profiles: {', '.join(PROFILES)}")
    return PROFILES[name.lower()]


def from_definition(definition: Config, name: str) -> Profile:
    """A profile's fields, over those of the built-in profile that `base` names."""
    changes = {"name": name} | {key: value for key, value in definition.items() if key != "base"}
    return _changed(builtin(str(definition["base"])) if "base" in definition else None, changes)


def family_of(model: Config, processor: Config) -> Profile | None:
    keys = ("image_processor_type", "feature_extractor_type", "processor_class")
    names = [model.get("model_type"), *(processor.get(key) for key in keys)]
    words = " ".join(str(name) for name in names).lower().replace("_", "")
    return next((PROFILES[family] for word, family in _FAMILIES if word in words), None)


def with_checkpoint(profile: Profile, model: Config, processor: Config, video_processor: Config) -> Profile:
    """Follow a checkpoint's config.json and its image and video preprocessor settings."""
    vision = model.get("vision_config") or model
    changes: Config = {
        "patch": processor.get("patch_size") or vision.get("patch_size"),
        "merge": processor.get("merge_size") or model.get("scale_factor") or model.get("spatial_merge_size"),
        "temporal": processor.get("temporal_patch_size"),
        "mean": processor.get("image_mean"),
        "std": processor.get("image_std"),
        "width": vision.get("embed_dim") or vision.get("hidden_size"),
        "mrope_ticks_per_second": vision.get("tokens_per_second"),
        "geometry": _geometry_changes(profile.geometry, vision, processor),
    }
    if isinstance(changes["patch"], dict):
        changes["patch"] = changes["patch"].get("height")
    if "resample" in processor:
        changes["filter"] = _FILTERS.get(processor["resample"], processor["resample"])
    if processor.get("do_normalize") is False:
        changes |= {"mean": [0, 0, 0], "std": [1, 1, 1]}
    if isinstance(profile.video_geometry, rules.Area) and profile.video_geometry.scope == "clip":
        changes["video_geometry"] = _geometry_changes(profile.video_geometry, vision, video_processor)
    return _changed(profile, _given(changes))


def with_settings(profile: Profile, options: DatasetSettings) -> Profile:
    sampling = replace(profile.sampling, snap_seconds=options.snap)
    if options.fps is not None or options.frames is not None:
        # A cap that belongs to the profile must not cut short a count, or every frame, asked for outright.
        outright = options.frames is not None or options.fps == "all"
        cap = None if outright else sampling.max_frames
        sampling = replace(sampling, fps=options.fps or sampling.fps, frames=options.frames, max_frames=cap)
    if options.max_frames is not None:
        sampling = replace(sampling, max_frames=options.max_frames)
    named = ("patch", "width", "layout", "context", "max_items", "weights", "tokenizer", "feature_layer")
    profile = replace(profile, sampling=sampling, **_given({name: getattr(options, name) for name in named}))
    if options.size is not None:
        profile = _with_size(profile, options.size)
    cell = profile.patch * profile.merge
    if isinstance(profile.geometry, rules.Fixed) and min(profile.geometry.width, profile.geometry.height) < cell:
        raise UsageError(f"size {profile.geometry.width} is smaller than one patch of {cell} px")
    return profile


def _with_size(profile: Profile, size: int) -> Profile:
    """For rules that keep the shape, `size` is the side of a square with the greatest area allowed."""

    def capped(rule: rules.Area) -> rules.Area:
        return replace(rule, min_pixels=min(rule.min_pixels, size**2), max_pixels=size**2)

    match profile.geometry:
        case rules.Fixed() as rule:
            return replace(profile, geometry=rules.resized(rule, size, size))
        case rules.Area() as rule:
            video = profile.video_geometry
            if isinstance(video, rules.Area):
                video = capped(video if video.scope == "shared" else replace(video, scope="picture"))
            return replace(profile, geometry=capped(rule), video_geometry=video)
        case rules.PatchBudget():
            return replace(profile, geometry=rules.PatchBudget(max_patches=max(1, (size // profile.patch) ** 2)))
        case rules.LongSide():
            return replace(profile, geometry=rules.LongSide(max_side=size))
    raise UsageError(f"size does not apply to {profile.name}; define a profile in YAML to change its tiles")


def _geometry_changes(rule: rules.Rule, vision: Config, processor: Config) -> Config:
    size = processor.get("size") or vision.get("image_size")
    sizes = size if isinstance(size, dict) else {"height": size, "width": size}
    changes: Config = {}
    match rule:
        case rules.Fixed(fit="pad"):
            pass  # Flamingo's own size and padding, whatever the encoder
        case rules.Fixed() if processor.get("do_center_crop") and (crop := processor.get("crop_size")):
            crop = crop if isinstance(crop, dict) else {"height": crop, "width": crop}
            scaled = size if isinstance(size, int) else sizes.get("shortest_edge")
            changes = {"fit": "crop", "scaled": [scaled] if scaled else [sizes.get("width"), sizes.get("height")]}
            changes |= {"width": crop.get("width"), "height": crop.get("height")}
        case rules.Fixed() if "shortest_edge" in sizes:
            changes = {"fit": "crop", "scaled": []} | dict.fromkeys(("width", "height"), sizes["shortest_edge"])
        case rules.Fixed():
            changes = {"width": sizes.get("width"), "height": sizes.get("height")}
            changes["fit"] = "stretch" if "size" in processor else None
        case rules.Area():
            changes = {
                "min_pixels": processor.get("min_pixels") or sizes.get("shortest_edge") or sizes.get("min_pixels"),
                "max_pixels": processor.get("max_pixels") or sizes.get("longest_edge") or sizes.get("max_pixels"),
            }
        case rules.PatchBudget():
            changes = {"max_patches": processor.get("max_num_patches")}
        case rules.LongSide():
            changes = {"max_side": sizes.get("longest_edge")}
        case rules.AnyRes():
            tile = sizes.get("shortest_edge") or sizes.get("height")
            changes = {"tile": tile, "canvases": processor.get("image_grid_pinpoints")}
        case rules.RatioTiles():
            changes = {"tile": sizes.get("height"), "max_tiles": processor.get("max_patches")}
        case rules.ScaledTiles():
            tile = (processor.get("max_image_size") or {}).get("longest_edge")
            whole = processor.get("do_image_splitting") is False
            changes = {"tile": tile, "long_side": tile if whole else sizes.get("longest_edge")}
    return _given(changes)


def _given(values: Config) -> Config:
    return {name: value for name, value in values.items() if value is not None}


def _changed(base: Profile | None, changes: Config) -> Profile:
    fields: Config = msgspec.to_builtins(base) if base else {}
    for name, value in changes.items():
        old = fields.get(name)
        merges = isinstance(old, dict) and isinstance(value, dict) and value.get("rule") in (None, old.get("rule"))
        fields[name] = old | value if merges else value
    try:
        return msgspec.convert(fields, Profile)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise UsageError(f"profile {fields['name']} is not valid: {error}") from None
