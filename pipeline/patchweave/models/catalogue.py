"""The built-in profiles. docs/profiles.md says what each one was checked against."""

from msgspec.structs import replace

from patchweave.plan import geometry as rules
from patchweave.plan.frames import Sampling
from patchweave.plan.profile import Markers, Profile

_VIT = "google/vit-base-patch16-224"
_CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
_CLIP_STD = (0.26862954, 0.26130258, 0.27577711)
_FLAMINGO_MARKERS = Markers(bos=True, chunk_end="<EOC>", before=("<image>",), image="<patch>")
_QWEN_MARKERS = Markers(
    before=("<|vision_start|>",), after=("<|vision_end|>",), image="<|image_pad|>", video="<|video_pad|>"
)

_QWEN2 = Profile(
    name="qwen2-vl",
    geometry=rules.Area(min_pixels=3136, max_pixels=12_845_056),
    video_geometry=rules.Area(min_pixels=100_352, max_pixels=602_112, scope="shared", total_pixels=90_316_800),
    patch=14,
    merge=2,
    temporal=2,
    sampling=Sampling(fps=2, min_frames=4, max_frames=768, pick="even-index32"),
    markers=_QWEN_MARKERS,
    context=32_768,
    mrope=True,
    filter="bicubic",
    mean=_CLIP_MEAN,
    std=_CLIP_STD,
    width=1280,
    tokenizer="Qwen/Qwen2-VL-7B-Instruct",
)

_OPEN = (
    Profile(name="vit-b16", geometry=rules.Fixed(width=224, height=224), markers=_FLAMINGO_MARKERS, weights=_VIT),
    Profile(
        name="flamingo",
        geometry=rules.Fixed(width=320, height=320, fit="pad"),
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
        geometry=rules.Fixed(width=224, height=224),
        patch=14,
        latents=64,
        markers=Markers(bos=True, around="<fake_token_around_image>"),
        layout="cross",
        context=2048,
        filter="bicubic",
        mean=_CLIP_MEAN,
        std=_CLIP_STD,
        width=1280,
        tokenizer="HuggingFaceM4/idefics-9b",
    ),
    _QWEN2,
    replace(
        _QWEN2, name="qwen2.5-vl", context=128_000, mrope_ticks_per_second=2, tokenizer="Qwen/Qwen2.5-VL-7B-Instruct"
    ),
    Profile(
        name="qwen3-vl",
        geometry=rules.Area(min_pixels=65_536, max_pixels=16_777_216),
        video_geometry=rules.Area(min_pixels=4096, max_pixels=25_165_824, scope="clip"),
        merge=2,
        temporal=2,
        sampling=Sampling(fps=2, min_frames=4, max_frames=768, pick="index64"),
        markers=replace(_QWEN_MARKERS, wrap="timed-step"),
        context=262_144,
        mrope=True,
        filter="bicubic",
        width=1152,
        tokenizer="Qwen/Qwen3-VL-8B-Instruct",
    ),
    Profile(
        name="llava-1.5",
        geometry=rules.Fixed(width=336, height=336, fit="crop", scaled=(336,), resizable=False),
        patch=14,
        markers=Markers(bos=True),
        context=4096,
        filter="bicubic",
        mean=_CLIP_MEAN,
        std=_CLIP_STD,
        width=1024,
        weights="openai/clip-vit-large-patch14-336",
        feature_layer=-2,
        tokenizer="llava-hf/llava-1.5-7b-hf",
    ),
    Profile(
        name="llava-next",
        geometry=rules.AnyRes(tile=336, canvases=((336, 672), (672, 336), (672, 672), (1008, 336), (336, 1008))),
        patch=14,
        markers=Markers(bos=True),
        context=32_768,
        tokenizer="llava-hf/llava-v1.6-mistral-7b-hf",
    ),
    Profile(
        name="llava-onevision",
        geometry=rules.AnyRes(
            tile=384, canvases=tuple((384 * i, 384 * j) for i in range(1, 7) for j in range(1, 7)), max_tiles=9
        ),
        video_geometry=rules.Flat(tokens=196),
        several_geometry=rules.Flat(tokens=730),
        patch=14,
        context=32_768,
        tokenizer="llava-hf/llava-onevision-qwen2-7b-ov-hf",
    ),
    Profile(
        name="internvl3",
        geometry=rules.RatioTiles(tile=448, max_tiles=12),
        video_geometry=rules.Flat(tokens=256),
        patch=14,
        merge=2,
        markers=Markers(before=("<img>",), after=("</img>",), image="<IMG_CONTEXT>", wrap="step"),
        context=32_768,
        tokenizer="OpenGVLab/InternVL3-8B-hf",
    ),
    Profile(
        name="gemma3",
        geometry=rules.Fixed(width=896, height=896, resizable=False),
        patch=14,
        merge=4,
        markers=Markers(bos=True, before=("\n\n", "<start_of_image>"), after=("<end_of_image>", "\n\n"), wrap="step"),
        context=131_072,
        count_only=True,
        tokenizer="google/gemma-3-4b-it",
    ),
    Profile(
        name="smolvlm",
        geometry=rules.ScaledTiles(tile=512, long_side=2048),
        video_geometry=rules.ScaledTiles(tile=512, long_side=512),
        merge=4,
        markers=Markers(bos=True),
        tokenizer="HuggingFaceTB/SmolVLM-256M-Instruct",
    ),
    Profile(
        name="pixtral",
        geometry=rules.LongSide(max_side=1024),
        markers=Markers(bos=True, image="[IMG]"),
        context=131_072,
        tokenizer="mistral-community/pixtral-12b",
    ),
    Profile(
        name="siglip2-naflex",
        geometry=rules.PatchBudget(max_patches=256),
        markers=_FLAMINGO_MARKERS,
        patch_order="channels-last",
        weights="google/siglip2-base-patch16-naflex",
    ),
)


def _hosted(name: str, geometry: rules.Rule, context: int) -> Profile:
    return Profile(name=name, geometry=geometry, context=context, markers=Markers(eos=False), estimate=True)


def _gemini(name: str, geometry: rules.Rule, frame_tokens: int, audio_rate: int) -> Profile:
    hosted = _hosted(name, geometry, 2**20)
    return replace(hosted, video_geometry=rules.Flat(tokens=frame_tokens), audio_tokens_per_second=audio_rate)


_HOSTED = (
    _hosted("openai", rules.PricedTiles(base_tokens=85, tile_tokens=170), 128_000),
    _hosted("openai-gpt-5", rules.PricedTiles(base_tokens=70, tile_tokens=140), 400_000),
    _hosted("openai-gpt-5.4", rules.PricedPatches(max_side=2048, max_patches=2500, multiplier=1.2), 400_000),
    _hosted("openai-gpt-6", rules.PricedPatches(max_side=65_535, max_patches=2500, multiplier=1.2), 400_000),
    replace(_hosted("anthropic", rules.LargestFit(max_side=1568, max_tokens=1568), 200_000), patch=28),
    replace(_hosted("anthropic-high-res", rules.LargestFit(max_side=2576, max_tokens=4784), 200_000), patch=28),
    _gemini("gemini", rules.Flat(tokens=1120), 70, 25),
    _gemini("gemini-2.5", rules.ShortSideTiles(tile_tokens=258), 258, 32),
)

PROFILES = {profile.name: profile for profile in _OPEN + _HOSTED}
