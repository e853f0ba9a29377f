"""Everything that workers need to know about a job. The driver loads it once and sends it to each."""

import os
from dataclasses import dataclass
from typing import Any

import msgspec

from patchweave.embed.projector import refuse_overflow
from patchweave.embed.weights import SEEDED, Embedding, checkpoint_sha256, read_embedding, seeded_embedding
from patchweave.errors import UsageError
from patchweave.options import Options
from patchweave.plan.geometry import Fixed
from patchweave.plan.profile import Profile
from patchweave.run.profiles import resolve_profile
from patchweave.sequence.vocabulary import Vocabulary, load_vocabulary
from patchweave.shards.manifest import Description
from patchweave.storage import files


@dataclass(frozen=True, slots=True, eq=False)
class BuildJob:
    root: str
    options: Options
    profile: Profile
    vocabulary: Vocabulary
    embedding: Embedding | None
    encoder: str | None  # the checkpoint, for `features`
    description: Description

    @property
    def driver_publishes(self) -> bool:
        """On one machine the driver does the waiting for the disk, and the worker goes on to its next unit."""
        return self.options.ray is None and not files.is_remote(self.root)


def build_job(root: str, options: Options) -> BuildJob:
    profile = resolve_profile(options)
    if not profile.builds:
        raise UsageError(
            f"{profile.name} only counts for now: tiling and hosted profiles cannot be built. Use `count`."
        )
    if options.width and not (profile.weights == SEEDED and options.store == "tokens"):
        raise UsageError("width applies only to tokens from --weights seeded; a checkpoint has its own")
    embedding, encoder, digest, width = None, None, None, profile.patching.patch_length
    if options.store == "tokens":
        embedding = _embedding(profile, options)
        digest, width = embedding.sha256, len(embedding.bias)
    elif options.store == "features":
        from patchweave.embed.features import feature_width

        if not isinstance(profile.geometry, Fixed) or profile.weights in (None, SEEDED) or options.patch:
            raise UsageError("the features store needs a fixed-size profile and a checkpoint with its own patch size")
        assert profile.weights
        encoder = (
            files.absolute(profile.weights) if os.path.exists(os.path.expanduser(profile.weights)) else profile.weights
        )
        width, digest = feature_width(encoder, profile.feature_layer), checkpoint_sha256(encoder)
    vocabulary = load_vocabulary(profile.tokenizer, profile.markers)
    description = Description(
        model=profile.name,
        store=options.store,
        layout=profile.layout,
        context=profile.context,
        width=width,
        patching=profile.patching,
        latents=profile.latents,
        mrope=profile.mrope,
        mrope_ticks_per_second=profile.mrope_ticks_per_second,
        control_ids=vocabulary.control_ids,
        vocab_size=vocabulary.size,
        weights_sha256=digest,
        tokenizer_sha256=vocabulary.sha256,
        settings=_settings(profile, options),
    )
    return BuildJob(root, options, profile, vocabulary, embedding, encoder, description)


def _embedding(profile: Profile, options: Options) -> Embedding:
    if profile.weights is None:
        raise UsageError(f"{profile.name} has no default weights: give --weights CHECKPOINT, or use --store patches")
    if profile.weights == SEEDED:
        embedding = seeded_embedding(profile.patching, profile.width, options.seed)
    else:
        embedding = read_embedding(profile.weights, profile.patching)
    refuse_overflow(embedding, profile.patching)
    return embedding


def _settings(profile: Profile, options: Options) -> dict[str, Any]:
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
        "overflow": options.overflow,
        "max_items": profile.max_items,
        "feature_layer": profile.feature_layer if options.store == "features" else None,
        "markers": profile.markers,
    }
    # Through JSON, so that it compares equal to what is read back, and 1 is written as 1.0 is.
    numbers = {name: float(settings[name]) for name in ("fps", "snap") if settings[name] != "all"}  # type: ignore[arg-type]
    return dict(msgspec.json.decode(msgspec.json.encode(settings | numbers)))


def first_difference(built: Description, asked: Description) -> str | None:
    """The setting that stops `asked` from adding to `built`, in words."""
    old, new = (
        {"model": d.model, "store": d.store, "layout": d.layout, "weights": d.weights_sha256, "width": d.width}
        | {"context": d.context, "tokenizer": d.tokenizer_sha256, "preprocessing": d.patching}
        for d in (built, asked)
    )
    # Weights and tokenizers go by their hashes: the same files may come under another name.
    names = ["model", "store", "patch", "seed", "width", "weights", *asked.settings, *new]
    old, new = built.settings | old, asked.settings | new
    for name in (name for name in names if old.get(name) != new[name]):
        if name in ("weights", "tokenizer"):
            return f"{name} {built.settings[name]}, and this run's {asked.settings[name]} has other content"
        return f"{name} {old.get(name)}, and this run has {name} {new[name]}"
    return None
