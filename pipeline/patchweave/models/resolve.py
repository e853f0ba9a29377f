"""Finds the profile that `--model` names, and applies the checkpoint's settings and the flags to it."""

import os
from pathlib import Path

from patchweave.config.parsing import read_yaml
from patchweave.config.settings import DatasetSettings
from patchweave.errors import UsageError
from patchweave.models import adapt, hub
from patchweave.models.catalogue import PROFILES
from patchweave.plan.profile import Profile


def resolve_profile(options: DatasetSettings) -> Profile:
    profile = _named(options.model)
    if options.weights not in (None, "seeded", profile.weights):
        assert options.weights
        profile = _following(profile, options.weights)
    return adapt.with_settings(profile, options)


def _named(model: str) -> Profile:
    path = Path(model).expanduser()
    if model.lower() in PROFILES or not (path.exists() or "/" in model):
        return adapt.builtin(model)
    if path.suffix.lower() in (".yaml", ".yml"):
        return adapt.from_definition(read_yaml(path), path.stem)
    family = adapt.family_of(*_configs(model)[:2])
    if family is None:
        raise UsageError(f"cannot tell how {model} counts tokens from its configs; define a profile in YAML")
    folder = os.path.abspath(path.parent if path.is_file() else path) if path.exists() else model
    # A vision encoder has no language model, and a LLaVA's embeddings are its CLIP's.
    own = {"weights": folder} if family.name in ("vit-b16", "siglip2-naflex") else {}
    if not own and hub.find_optional(model, "tokenizer.json"):
        own = {"tokenizer": folder}
    return _following(adapt.from_definition({"base": family.name} | own, os.path.basename(folder)), model)


def _following(profile: Profile, checkpoint: str) -> Profile:
    model, processor, video_processor = _configs(checkpoint)
    if not model and checkpoint.endswith(".safetensors"):
        from patchweave.embed.weights import native_sizes

        model = native_sizes(str(hub.require_file(checkpoint, "model.safetensors")))
    family = adapt.family_of(model, processor)
    if family and family.name == "siglip2-naflex" and profile.name == "vit-b16":
        raise UsageError(f"{checkpoint} takes pictures of any shape; add --model siglip2-naflex")
    return adapt.with_checkpoint(profile, model, processor, video_processor)


def _configs(checkpoint: str) -> tuple[adapt.Config, adapt.Config, adapt.Config]:
    given = Path(checkpoint).expanduser()
    own_name = given.is_file() and given.suffix == ".json" and given.name != "config.json"
    processor = hub.read_config(checkpoint, given.name if own_name else "preprocessor_config.json")
    if not processor:
        processor = hub.read_config(checkpoint, "processor_config.json")
    # Newer processors keep both parts in one file.
    video = processor.get("video_processor")
    model = hub.read_config(checkpoint, "config.json")
    if video is None and "qwen3" in str(model.get("model_type")):
        video = hub.read_config(checkpoint, "video_preprocessor_config.json")
    return model, processor.get("image_processor") or processor, video or {}
