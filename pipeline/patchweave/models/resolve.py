"""Finds the profile that `--model` names, and applies the checkpoint's settings and the flags to it."""

import os
from pathlib import Path

from msgspec.structs import replace

from patchweave.config.parsing import read_yaml
from patchweave.config.settings import DatasetSettings
from patchweave.errors import UsageError
from patchweave.models import adapt, hub
from patchweave.models.catalogue import OTHER_CHECKPOINTS, PROFILES
from patchweave.models.checkpoint import Checkpoint, Config, fixed_size_of, given, look_of
from patchweave.models.families import FAMILIES
from patchweave.models.families.qwen import Area
from patchweave.models.family import Family, processor_type
from patchweave.plan.geometry import Fixed, PatchBudget
from patchweave.plan.profile import Profile


def resolve_profile(settings: DatasetSettings, follows_processor: bool = True) -> Profile:
    """Return the profile for some settings. `follows_processor` is off for a dataset that 0.1 began."""
    profile = _named(settings.model, follows_processor)
    if settings.weights and settings.weights not in ("seeded", profile.weights) and not profile.checkpoint:
        profile = _with_encoder(profile, Checkpoint(settings.weights))
    return adapt.with_settings(profile, settings)


def default_store(profile: Profile, settings: DatasetSettings) -> str:
    """Return the store of a new dataset when none is named. No whole model takes patch embeddings."""
    return "tokens" if settings.weights or (profile.weights and not profile.checkpoint) else "encoded"


def _named(model: str, follows_processor: bool) -> Profile:
    path = Path(model).expanduser()
    if model.lower() in PROFILES or not (path.exists() or "/" in model):
        return adapt.builtin(model)
    if path.suffix.lower() in (".yaml", ".yml"):
        return adapt.from_definition(read_yaml(path), path.stem)
    checkpoint = Checkpoint(model)
    family, base = _family_of(checkpoint), _other_profile_of(checkpoint)
    if not (profile := PROFILES[family.profile.name] if family else base):
        known = ", ".join(sorted({name for family in FAMILIES.values() for name in family.model_types}))
        found = f"has model_type {checkpoint.model_type!r}" if checkpoint.model_type else "has no config.json"
        raise UsageError(
            f"{model} {found}, so we cannot tell what its processor does. Known: {known}, and the vision encoders that "
            "`patchweave models` lists. A profile in YAML can describe another model."
        )
    profile = replace(profile, name=os.path.basename(hub.repository_of(checkpoint.folder)[0]))
    if profile.weights and not family:  # a vision encoder, which has no language model
        return _with_encoder(replace(profile, weights=checkpoint.folder), checkpoint)
    if hub.has_file(model, "tokenizer.json"):
        own_class = family.tokenizer_class or checkpoint.tokenizer.get("tokenizer_class") if family else None
        profile = replace(profile, tokenizer=checkpoint.folder, tokenizer_class=own_class, counts_with_tokenizer=True)
    elif checkpoint.tokenizer:
        raise UsageError(f"{model} has no tokenizer.json; load its tokenizer with transformers and save it again")
    if not family:
        return _with_encoder(profile, checkpoint)
    return _with_family(profile, family, checkpoint, follows_processor)


def _family_of(checkpoint: Checkpoint) -> Family | None:
    return next((family for family in FAMILIES.values() if family.claims(checkpoint)), None)


def _other_profile_of(checkpoint: Checkpoint) -> Profile | None:
    kind = checkpoint.model_type or processor_type(checkpoint)
    return next((PROFILES[name] for name, kinds in OTHER_CHECKPOINTS.items() if kind in kinds), None)


def _with_family(profile: Profile, family: Family, checkpoint: Checkpoint, follows_processor: bool) -> Profile:
    """Follow the configs of a whole vision-language model."""
    if checkpoint.images.get("do_resize") is False:
        raise UsageError(f"{checkpoint.reference}'s processor has do_resize off, which is not supported")
    try:
        changes = _common(checkpoint) | given(family.read(checkpoint))
    except UsageError as error:
        raise UsageError(f"{checkpoint.reference}: {error}") from None
    if not follows_processor:
        # Such a dataset keeps the built-in window and, unless its limits are a clip's, the built-in video rule.
        is_clip = isinstance(profile.video_geometry, Area) and profile.video_geometry.scope == "clip"
        kept = ("sampling",) if is_clip else ("sampling", "video_geometry")
        return adapt.changed(profile, {name: value for name, value in changes.items() if name not in kept})
    if family.video_processor:
        look = look_of(checkpoint.videos)
        changes |= {f"video_{name}": look[name] for name in ("mean", "std") if look.get(name) != changes.get(name)}
    if checkpoint.tokenizer.get("bos_token", "") is None:
        changes["markers"] = changes.get("markers", {}) | {"bos": False}
    window = (checkpoint.model.get("text_config") or checkpoint.model).get("max_position_embeddings")
    return adapt.changed(profile, changes | given({"context": window, "checkpoint": checkpoint.folder}))


def _with_encoder(profile: Profile, checkpoint: Checkpoint) -> Profile:
    """Follow the patch size, resize, crop and normalisation of the checkpoint that embeds the patches."""
    if _other_profile_of(checkpoint) is PROFILES["siglip2-naflex"] and profile.name == "vit-b16":
        raise UsageError(f"{checkpoint.reference} takes pictures of any shape; add --model siglip2-naflex")
    if (family := _family_of(checkpoint)) and family.profile.name == profile.family:
        return _with_family(profile, family, checkpoint, follows_processor=False)
    images, geometry = checkpoint.images, {}
    if isinstance(profile.geometry, Fixed) and profile.geometry.fit != "pad":  # Flamingo pads, whatever the encoder
        geometry = fixed_size_of(images, checkpoint.vision)
    elif isinstance(profile.geometry, PatchBudget):
        geometry = given({"max_patches": images.get("max_num_patches")})
    patch = images.get("patch_size") or checkpoint.vision.get("patch_size")
    return adapt.changed(profile, _common(checkpoint) | given({"patch": patch, "geometry": geometry}))


def _common(checkpoint: Checkpoint) -> Config:
    width = checkpoint.vision.get("embed_dim") or checkpoint.vision.get("hidden_size")
    return look_of(checkpoint.images) | given({"width": width})
