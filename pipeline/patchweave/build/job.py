"""Everything that workers need to know about a job. The driver loads it once and sends it to each."""

import dataclasses
import os
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from patchweave.config.settings import DatasetSettings, Settings
from patchweave.embed.weights import SEEDED
from patchweave.errors import UsageError
from patchweave.models import hub
from patchweave.models.processor_files import processor_files
from patchweave.models.resolve import default_store, resolve_profile
from patchweave.plan.profile import Profile
from patchweave.sequence import TEXT_RULES
from patchweave.sequence.vocabulary import Vocabulary, vocabulary_of
from patchweave.shards import manifest as layout
from patchweave.shards.description import Description
from patchweave.stores.base import Store
from patchweave.stores.table import store_named

_SET_AT_FIRST_BUILD = ("family", "commit", "template_date")


@dataclass(frozen=True, slots=True, eq=False)
class BuildJob:
    root: str
    settings: Settings
    profile: Profile
    vocabulary: Vocabulary
    store: Store
    description: Description
    files: dict[str, bytes]  # what the dataset keeps beside dataset.json, by name


def build_job(root: str, settings: Settings, built: Description | None = None) -> BuildJob:
    """Load the profile, weights and tokenizer. `built` describes the dataset that is there already, if any."""
    options = settings.dataset
    profile = resolve_profile(options)
    continued = built if built and built.model == profile.name else None  # `--reuse` may give another model's
    if continued and continued.family != profile.family:
        profile = resolve_profile(options, follows_processor=False)
    if not profile.builds:
        cause = "counts audio, which is not stored" if profile.audio_tokens_per_second else "gives no pixels to store"
        raise UsageError(f"{profile.name} cannot be built: it {cause}. Use `count`.")
    store_name = options.store or (built.store if built else default_store(profile, options))
    store = store_named(store_name).for_build(profile, options)
    is_plain = all(rule.is_plain for rule in profile.rules)
    version = max(built.format_version if built else store.format_version, 1 if is_plain else 2)
    store = dataclasses.replace(store, format_version=version)
    if options.width and (profile.weights != SEEDED or options.width != store.width):
        raise UsageError("width applies only to tokens from --weights seeded; a checkpoint has its own")
    vocabulary = vocabulary_of(profile, built.template_date if built else None)
    description = Description(
        model=profile.name,
        store=store.name,
        layout=profile.layout,
        context=profile.context,
        width=store.width,
        patching=profile.patching,
        latents=profile.latents,
        mrope=profile.mrope,
        mrope_ticks_per_second=profile.mrope_ticks_per_second,
        control_ids=vocabulary.control_ids,
        vocab_size=vocabulary.size,
        weights_sha256=store.weights_sha256,
        tokenizer_sha256=vocabulary.sha256,
        settings=_settings(profile, options, store),
        text_rules=TEXT_RULES,
        format_version=version,
        family=profile.family,
        commit=hub.commit_of(profile.checkpoint) if profile.checkpoint else None,
        template_date=vocabulary.date if "strftime_now" in (vocabulary.chat_template or "") else None,
        feature_levels=profile.feature_levels if store.has_encoder and profile.checkpoint else 0,
    )
    if continued:
        description = replace(description, **{name: getattr(continued, name) for name in _SET_AT_FIRST_BUILD})
    texts = {layout.TOKENIZER: vocabulary.tokenizer_json, layout.CHAT_TEMPLATE: vocabulary.chat_template}
    files = {name: text.encode() for name, text in (texts | processor_files(profile)).items() if text}
    return BuildJob(root, settings, profile, vocabulary, store, description, files)


def _settings(profile: Profile, options: DatasetSettings, store: Store) -> dict[str, Any]:
    """Return the settings as resolved, so that spelling out a default is no change, without this machine's paths."""

    def public(reference: str | None) -> str | None:
        is_path = reference and os.path.exists(os.path.expanduser(reference))
        return os.path.basename(os.path.abspath(reference or "")) if is_path else reference

    sampling = profile.sampling
    settings = {
        "weights": public(profile.weights),
        "tokenizer": public(profile.tokenizer),
        "seed": options.seed if profile.weights == SEEDED else None,
        "patch": profile.patch,
        "size": [profile.geometry, profile.video_geometry, profile.several_geometry],
        "frames": sampling.frames,
        "fps": sampling.fps,
        "max_frames": sampling.max_frames,
        "min_frames": sampling.min_frames,
        "pick": sampling.pick,
        "snap": sampling.snap_seconds,
        "max_items": profile.max_items,
        "feature_layer": profile.feature_layer if store.has_encoder else None,
        "markers": profile.markers,
    }
    # A setting that nothing resolves stands as it was given.
    settings |= {n: v for n, v in asdict(options).items() if n not in (*settings, *Description.__struct_fields__)}
    # Through JSON, so that it compares equal to what is read back, and 1 is written as 1.0 is.
    numbers = {name: float(settings[name]) for name in ("fps", "snap") if settings[name] != "all"}  # type: ignore[arg-type]
    return dict(msgspec.json.decode(msgspec.json.encode(settings | numbers)))
