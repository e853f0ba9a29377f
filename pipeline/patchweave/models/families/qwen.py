"""Qwen2-VL to Qwen3.5: the picture's own shape within an area, frames in pairs, and positions in three dimensions."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from patchweave.models import family
from patchweave.models.checkpoint import Checkpoint, Config, given, sides_of
from patchweave.models.family import Arguments, Family, of_kind
from patchweave.models.pixels import Visual, scale_and_shift
from patchweave.plan.frames import Sampling
from patchweave.plan.geometry import PatchBudget, Rule, Shape, Sizes, Whole, grid_shape, refuse_thin
from patchweave.plan.markers import Markers
from patchweave.plan.profile import Patching, Profile
from patchweave.samples import Kind

_MAX_RATIO = 200
_NAMES: dict[Kind, tuple[str, str]] = {
    "image": ("pixel_values", "image_grid_thw"),
    "video": ("pixel_values_videos", "video_grid_thw"),
}
_MARKERS = Markers(
    before=("<|vision_start|>",), after=("<|vision_end|>",), image="<|image_pad|>", video="<|video_pad|>"
)


class Area(Rule, frozen=True, tag="area"):
    """Whole tokens, within an area."""

    min_pixels: Whole
    max_pixels: Whole
    # For video, `clip` applies the limits to all frames together. `shared` is qwen-vl-utils' variant of `picture`.
    scope: Literal["picture", "shared", "clip"] = "picture"
    total_pixels: Whole | None = None  # if set, a frame has at most `max_pixels`, and at most its share of these

    def shape(self, sizes: Sizes) -> Shape:
        width, height, cell = sizes.width, sizes.height, sizes.cell
        padded = math.ceil(sizes.frames / sizes.temporal) * sizes.temporal
        least, most, depth = self.min_pixels, self._most_pixels(sizes, padded), padded if self.scope == "clip" else 1
        if self.scope == "clip" and min(width, height) < cell:
            scale = cell / min(width, height)
            width, height = int(width * scale), int(height * scale)
        refuse_thin(width, height, _MAX_RATIO)
        fewest = 1 if self.scope == "shared" else 0
        columns, rows = max(fewest, round(width / cell)), max(fewest, round(height / cell))
        area = depth * columns * rows * cell * cell
        if area > most:
            shrink = math.sqrt(depth * width * height / most)
            columns, rows = max(1, math.floor(width / shrink / cell)), max(1, math.floor(height / shrink / cell))
        elif area < least:
            grow = math.sqrt(least / (depth * width * height))
            columns, rows = math.ceil(width * grow / cell), math.ceil(height * grow / cell)
        if self.scope == "shared":
            refuse_thin(columns * cell, rows * cell, _MAX_RATIO)  # the processor checks the resized frames again
        return grid_shape(columns, rows, sizes)

    def sized(self, size: int, cell: int) -> "Area":
        return replace(self, min_pixels=min(self.min_pixels, size**2), max_pixels=size**2)

    def coarsened(self, sizes: Sizes, max_tokens: int) -> Shape:
        return PatchBudget(max_patches=max_tokens).shape(sizes)

    def fewest_native_tokens(self, cell: int, steps: int) -> int:
        return math.ceil(self.min_pixels / cell**2 / (steps if self.scope == "clip" else 1))

    def processor_arguments(self, cell: int) -> dict[str, Any]:
        is_capped_clip = self.scope == "clip" and self.total_pixels
        most = self.total_pixels if is_capped_clip else self.max_pixels
        size = {
            "size": {"shortest_edge": self.min_pixels, "longest_edge": most},
            "min_pixels": None,
            "max_pixels": None,
        }
        cap = {"cap_pixels_per_frame": True, "max_video_tokens": self.max_pixels // cell**2}
        return size | (cap if is_capped_clip else {})

    def _most_pixels(self, sizes: Sizes, padded: int) -> float:
        if not self.total_pixels:
            return self.max_pixels
        share = {
            "shared": self.total_pixels / padded * 2,
            "picture": self.total_pixels * sizes.temporal // sizes.frames,
            "clip": self.total_pixels // sizes.frames,
        }[self.scope]
        frame = max(min(self.max_pixels, share), int(self.min_pixels * 1.05))
        return frame * sizes.frames if self.scope == "clip" else frame


class Qwen2(Family):
    title = "Qwen2-VL"
    profile = Profile(
        name="qwen2-vl",
        geometry=Area(min_pixels=3136, max_pixels=12_845_056),
        video_geometry=Area(min_pixels=100_352, max_pixels=602_112, scope="shared", total_pixels=90_316_800),
        patch=14,
        merge=2,
        temporal=2,
        sampling=Sampling(fps=2, min_frames=4, max_frames=768, pick="even-index32"),
        markers=_MARKERS,
        context=32_768,
        mrope=True,
        filter="bicubic",
        mean=family.CLIP_MEAN,
        std=family.CLIP_STD,
        width=1280,
        tokenizer="Qwen/Qwen2-VL-7B-Instruct",
    )
    model_types: ClassVar[tuple[str, ...]] = ("qwen2_vl",)
    processor_class = "Qwen2VLProcessor"
    image_processor = "Qwen2VLImageProcessor"
    video_processor = "Qwen2VLVideoProcessor"

    def read(self, checkpoint: Checkpoint) -> Config:
        images, vision = checkpoint.images, checkpoint.vision
        patch, merge = images.get("patch_size") or vision.get("patch_size"), images.get("merge_size")
        cell = (patch or self.profile.patch) * (merge or self.profile.merge)
        return {
            "patch": patch,
            "merge": merge,
            "temporal": images.get("temporal_patch_size"),
            "mrope_ticks_per_second": vision.get("tokens_per_second") if self.profile.mrope_ticks_per_second else None,
            "feature_levels": 1 + len(vision.get("deepstack_visual_indexes") or ()),
            "geometry": _area_of(images),
        } | self._read_video(checkpoint.videos, cell)

    def _read_video(self, videos: Config, cell: int) -> Config:
        total = int(videos.get("max_video_tokens", 128_000) * cell * cell * 0.9)
        scope = {"scope": "picture", "total_pixels": total if videos.get("cap_pixels_per_frame") else None}
        sampling = family.sampling_of(videos) | {"pick": "even-stride"}
        return {"video_geometry": _area_of(videos) | scope, "sampling": sampling}

    def sized_video(self, profile: Profile, size: int) -> Config:
        rule, cell = profile.video_geometry, profile.patch * profile.merge
        if not isinstance(rule, Area):
            return {}
        if rule.scope != "clip" or not profile.checkpoint:
            scope: Any = "picture" if rule.scope == "clip" else rule.scope
            return {"video_geometry": replace(rule.sized(size, cell), scope=scope)}
        # The processor caps a frame in whole tokens, and never at less than 1.05 times its least area.
        frame, clip = max(1, size**2 // cell**2) * cell**2, rule.total_pixels or rule.max_pixels
        least = min(rule.min_pixels, int(frame / 1.05))
        return {"video_geometry": replace(rule, min_pixels=least, max_pixels=frame, total_pixels=clip)}

    def sampling_arguments(self, sampling: Sampling, videos: Config) -> Config:
        limits = {"min_frames": sampling.min_frames, "max_frames": sampling.max_frames or 10**7}
        return super().sampling_arguments(sampling, videos) | limits

    def vision_inputs(
        self, items: Sequence[Visual], patching: Patching, geometry: Config, row_items: Sequence[int] = ()
    ) -> Arguments:
        arguments: Arguments = {}
        for kind, (values_name, grids_name) in _NAMES.items():
            if chosen := of_kind(items, kind):
                scale, shift = (c.repeat(patching.patch_length // 3) for c in scale_and_shift(patching, kind))
                values = np.concatenate([item.tokens for item in chosen], dtype=np.float32)
                values *= scale
                values += shift
                arguments |= {values_name: values, grids_name: np.array([item.grid for item in chosen])}
        return arguments

    def feature_inputs(self, items: Sequence[Visual], levels: int) -> Arguments:
        outputs = {}
        for kind in {item.kind: None for item in items}:
            split = (np.split(item.tokens, levels, axis=1) for item in of_kind(items, kind))
            first, *deeper = map(list, zip(*split, strict=True))
            outputs[kind] = {"pooler_output": first} | ({"deepstack_features": deeper} if deeper else {})
        return dict(outputs.items())

    def text_inputs(self, is_image: NDArray[np.bool_], is_video: NDArray[np.bool_]) -> Arguments:
        return {"mm_token_type_ids": is_image + 2 * is_video.astype(np.int64)}


class Qwen25(Qwen2):
    title = "Qwen2.5-VL"
    profile = replace(
        Qwen2.profile,
        name="qwen2.5-vl",
        context=128_000,
        mrope_ticks_per_second=2,
        tokenizer="Qwen/Qwen2.5-VL-7B-Instruct",
    )
    model_types = ("qwen2_5_vl",)
    processor_class = "Qwen2_5_VLProcessor"


class Qwen3(Qwen2):
    title = "Qwen3-VL"
    profile = replace(
        Qwen2.profile,
        name="qwen3-vl",
        geometry=Area(min_pixels=65_536, max_pixels=16_777_216),
        video_geometry=Area(min_pixels=4096, max_pixels=25_165_824, scope="clip"),
        patch=16,
        sampling=replace(Qwen2.profile.sampling, pick="index64"),
        markers=replace(_MARKERS, wrap="timed-step"),
        context=262_144,
        mean=(0.5, 0.5, 0.5),
        std=(0.5, 0.5, 0.5),
        width=1152,
        tokenizer="Qwen/Qwen3-VL-8B-Instruct",
    )
    model_types = ("qwen3_vl", "qwen3_vl_moe")
    processor_class = "Qwen3VLProcessor"
    video_processor = "Qwen3VLVideoProcessor"

    def _read_video(self, videos: Config, cell: int) -> Config:
        area = _area_of(videos)
        if videos.get("cap_pixels_per_frame"):
            area |= {"max_pixels": videos.get("max_video_tokens", 768) * cell**2, "total_pixels": area["max_pixels"]}
        return {"video_geometry": area, "sampling": family.sampling_of(videos)}


class Qwen35(Qwen3):
    title = "Qwen3.5"
    profile = replace(Qwen3.profile, name="qwen3.5", tokenizer="Qwen/Qwen3.5-9B", tokenizer_class="Qwen3_5Tokenizer")
    model_types = ("qwen3_5", "qwen3_5_moe")
    tokenizer_class = "Qwen3_5Tokenizer"
    can_pack = False  # its recurrent layers carry their state from one sample into the next


def _area_of(processor: Config) -> Config:
    sides = sides_of(processor.get("size"))
    edges = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}
    return given({name: processor.get(name) or sides.get(edge) or sides.get(name) for name, edge in edges.items()})
