"""The built-in profiles. docs/profiles.md says what each one was checked against."""

from msgspec.structs import replace

from patchweave.models.families import FAMILIES
from patchweave.models.family import CLIP_MEAN, CLIP_STD
from patchweave.models.hosted import HOSTED
from patchweave.plan.frames import Sampling
from patchweave.plan.geometry import Fixed, PatchBudget
from patchweave.plan.markers import Markers
from patchweave.plan.profile import Profile

_VIT = "google/vit-base-patch16-224"
_FLAMINGO_MARKERS = Markers(bos=True, chunk_end="<EOC>", before=("<image>",), image="<patch>")

_OWN = (
    Profile(name="vit-b16", geometry=Fixed(width=224, height=224), markers=_FLAMINGO_MARKERS, weights=_VIT),
    Profile(
        name="flamingo",
        geometry=Fixed(width=320, height=320, fit="pad"),
        latents=64,
        sampling=Sampling(fps=1, max_frames=8),
        markers=_FLAMINGO_MARKERS,
        layout="cross",
        context=256,
        max_items=5,
        weights=_VIT,
    ),
    Profile(
        name="idefics",
        geometry=Fixed(width=224, height=224),
        patch=14,
        latents=64,
        markers=Markers(bos=True, around="<fake_token_around_image>"),
        layout="cross",
        context=2048,
        filter="bicubic",
        mean=CLIP_MEAN,
        std=CLIP_STD,
        width=1280,
        tokenizer="HuggingFaceM4/idefics-9b",
    ),
    Profile(
        name="siglip2-naflex",
        geometry=PatchBudget(max_patches=256),
        markers=_FLAMINGO_MARKERS,
        patch_order="channels-last",
        weights="google/siglip2-base-patch16-naflex",
    ),
)
_OF_FAMILIES = tuple(replace(family.profile, family=name) for name, family in FAMILIES.items())

PROFILES = {profile.name: profile for profile in _OWN + _OF_FAMILIES + HOSTED}

# The checkpoints that belong to no family: the profile for each `model_type`, or for the image processor of a folder
# that has no config.json.
OTHER_CHECKPOINTS = {
    "vit-b16": (
        *("vit", "vit_mae", "vit_msn", "dinov2", "dinov2_with_registers"),
        *("clip", "clip_vision_model", "siglip", "siglip_vision_model"),
        *("ViTImageProcessor", "BitImageProcessor", "CLIPImageProcessor", "SiglipImageProcessor"),
    ),
    "siglip2-naflex": ("siglip2", "siglip2_vision_model", "Siglip2ImageProcessor"),
    "idefics": ("idefics", "IdeficsImageProcessor"),
}
