"""Profiles changed by a YAML definition or by the user's flags."""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace

from patchweave.config.settings import DatasetSettings
from patchweave.errors import UsageError
from patchweave.models.catalogue import PROFILES
from patchweave.models.checkpoint import Config, given
from patchweave.models.families import FAMILIES
from patchweave.plan.geometry import Fixed, Rule
from patchweave.plan.profile import Profile

_RULE_FIELDS = ("geometry", "video_geometry", "several_geometry")


def builtin(name: str) -> Profile:
    if name.lower() not in PROFILES:
        raise UsageError(f"model {name!r} is not a profile, a file or a checkpoint. Profiles: {', '.join(PROFILES)}")
    return PROFILES[name.lower()]


def from_definition(definition: Config, name: str) -> Profile:
    """Return the profile with these fields, over those of the built-in profile that `base` names."""
    changes = {"name": name} | {key: value for key, value in definition.items() if key != "base"}
    if "tokenizer" in changes:
        changes = {"tokenizer_class": None} | changes
    blank = Profile(name=name, geometry=Rule())
    profile = changed(builtin(str(definition["base"])) if "base" in definition else blank, changes)
    if profile.geometry == blank.geometry or profile.family not in (None, *FAMILIES):
        raise UsageError(f"profile {name} is not valid: it needs a `base` or a `geometry`, and a known `family` if any")
    return profile


def changed(base: Profile, changes: Config) -> Profile:
    """Validate plain values and apply them. A dict changes only the fields that it names, unless it names a rule."""
    types = {field.name: field.type for field in msgspec.structs.fields(Profile)}
    converted = {}
    for name, value in changes.items():
        if name not in types:
            raise UsageError(f"profile {changes.get('name', base.name)} is not valid: unknown field `{name}`")
        old, wanted = getattr(base, name), types[name]
        if isinstance(value, dict):
            rules = {rule.__struct_config__.tag: rule for rule in _kinds_of(Rule)} if name in _RULE_FIELDS else {}
            wanted = rules.get(value.get("rule"), type(old) if isinstance(old, Struct) else wanted)
            value = asdict(old) | value if type(old) is wanted else value
        try:
            converted[name] = msgspec.convert(value, wanted)
        except (msgspec.ValidationError, UnicodeError) as error:
            raise UsageError(f"profile {changes.get('name', base.name)} is not valid: `{name}`: {error}") from None
    return replace(base, **converted)


def with_settings(profile: Profile, settings: DatasetSettings) -> Profile:
    """Apply the user's flags."""
    sampling = replace(profile.sampling, snap_seconds=settings.snap)
    if settings.fps is not None or settings.frames is not None:
        # A cap that belongs to the profile must not cut short a count, or every frame, asked for outright.
        outright = settings.frames is not None or settings.fps == "all"
        cap = None if outright else sampling.max_frames
        sampling = replace(sampling, fps=settings.fps or sampling.fps, frames=settings.frames, max_frames=cap)
    if settings.max_frames is not None:
        sampling = replace(sampling, max_frames=settings.max_frames)
    if settings.tokenizer not in (None, profile.tokenizer):
        profile = replace(profile, tokenizer_class=None, counts_with_tokenizer=profile.markers.has_text)
    if settings.patch not in (None, profile.patch) and (profile.checkpoint or not profile.geometry.is_plain):
        raise UsageError(f"patch does not apply to {profile.name}, which has its own; size spends fewer tokens")
    named = ("patch", "width", "layout", "context", "max_items", "weights", "tokenizer", "feature_layer")
    profile = replace(profile, sampling=sampling, **given({name: getattr(settings, name) for name in named}))
    if settings.size is not None:
        profile = _with_size(profile, settings.size)
    cell = profile.patch * profile.merge
    if isinstance(profile.geometry, Fixed) and min(profile.geometry.width, profile.geometry.height) < cell:
        raise UsageError(f"size {profile.geometry.width} is smaller than one patch of {cell} px")
    return profile


def _with_size(profile: Profile, size: int) -> Profile:
    rule = profile.geometry.sized(size, profile.patch * profile.merge)
    if rule is None or (profile.checkpoint and isinstance(rule, Fixed) and rule != profile.geometry):
        raise UsageError(f"size does not apply to {profile.name}, which takes pictures of one size or sets its own")
    video = FAMILIES[profile.family].sized_video(profile, size) if profile.family else {}
    return replace(profile, geometry=rule, **video)


def _kinds_of(rule: type[Rule]) -> Iterator[Any]:
    for kind in rule.__subclasses__():
        yield kind
        yield from _kinds_of(kind)
