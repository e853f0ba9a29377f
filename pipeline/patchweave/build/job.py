"""Everything that workers need to know about a job. The driver loads it once and sends it to each."""

import os
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec.structs import asdict

from patchweave.config.settings import DatasetSettings, Settings
from patchweave.embed.weights import SEEDED
from patchweave.errors import UsageError
from patchweave.models.resolve import resolve_profile
from patchweave.plan.profile import Profile
from patchweave.sequence import TEXT_RULES
from patchweave.sequence.vocabulary import Vocabulary, load_vocabulary
from patchweave.shards import manifest as layout
from patchweave.shards.description import Description
from patchweave.stores.base import Store
from patchweave.stores.table import store_named


@dataclass(frozen=True, slots=True, eq=False)
class BuildJob:
    root: str
    settings: Settings
    profile: Profile
    vocabulary: Vocabulary
    store: Store
    description: Description

    @property
    def files(self) -> dict[str, bytes]:
        """What the dataset keeps beside dataset.json, by name."""
        texts = {layout.TOKENIZER: self.vocabulary.tokenizer_json, layout.CHAT_TEMPLATE: self.vocabulary.chat_template}
        return {name: text.encode() for name, text in texts.items() if text}


def build_job(root: str, settings: Settings, built: Description | None = None) -> BuildJob:
    """Load the profile, weights and tokenizer. `built` describes the dataset that is there already, if any."""
    options = settings.dataset
    profile = resolve_profile(options)
    if not profile.builds:
        raise UsageError(
            f"{profile.name} only counts for now: tiling and hosted profiles cannot be built. Use `count`."
        )
    store = store_named(options.store or "tokens").for_build(profile, options)
    if options.width and (profile.weights != SEEDED or options.width != store.width):
        raise UsageError("width applies only to tokens from --weights seeded; a checkpoint has its own")
    vocabulary = load_vocabulary(profile.tokenizer, profile.markers)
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
    )
    return BuildJob(root, settings, profile, vocabulary, store, description)


def _settings(profile: Profile, options: DatasetSettings, store: Store) -> dict[str, Any]:
    """As resolved, so that spelling out a default is no change; and without this machine's paths."""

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
