"""Idefics3, SmolVLM and SmolVLM2: tiles, each after a tag for its place, and then an overview."""

import itertools
import math
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Any, ClassVar

from msgspec.structs import replace

from patchweave.models.checkpoint import Checkpoint, Config, sides_of
from patchweave.models.family import FROM_FILE, Arguments, Family, merge_for
from patchweave.models.number_words import in_words
from patchweave.models.pixels import Visual, grouped
from patchweave.plan.frames import Sampling
from patchweave.plan.geometry import Placement, Rule, Shape, Sizes, View, Whole, tile_views
from patchweave.plan.markers import Markers, Showing, Spelling
from patchweave.plan.profile import Patching, Profile
from patchweave.samples import Kind

_MAX_SIDE = 4096  # the processor's own limit
_OVERVIEW = "<global-img>"


class ScaledTiles(Rule, frozen=True, tag="scaled-tiles"):
    """Scaled to a long side, then stretched to whole tiles, or to one if `splits` is off."""

    is_plain: ClassVar[bool] = False

    tile: Whole
    long_side: Whole
    splits: bool = True

    def shape(self, sizes: Sizes) -> Shape:
        tile, tokens = self.tile, (self.tile // sizes.cell) ** 2
        scaled = _with_long_side(sizes.width, sizes.height, self.long_side, multiple=2)
        if max(scaled) > _MAX_SIDE:
            scaled = _with_long_side(*scaled, _MAX_SIDE)
        stretched = _with_long_side(*scaled, math.ceil(max(scaled) / tile) * tile)
        columns, rows = (math.ceil(side / tile) if self.splits else 1 for side in stretched)
        canvas = (columns * tile, rows * tile)
        # Enlarging first changes nothing that a second resize keeps, so only a step that loses detail is taken.
        loses_detail = scaled != canvas and (scaled[0] < 2 * sizes.width or scaled[1] < 2 * sizes.height)
        whole = View(tile // sizes.patch, tile // sizes.patch, Placement(*canvas), (scaled,) * loses_detail)
        if columns * rows == 1:
            return Shape(tokens, (whole,))
        overview = replace(whole, placement=Placement(tile, tile), via=(*whole.via, canvas))
        return Shape(
            tokens * (columns * rows + 1), (*tile_views(whole, columns, rows, tile), overview), (rows, columns)
        )

    def sized(self, size: int, cell: int) -> Rule:
        return replace(self, long_side=size)

    def smaller(self, cell: int) -> Iterable[Rule]:
        return (replace(self, long_side=tiles * self.tile) for tiles in range((self.long_side - 1) // self.tile, 0, -1))

    def processor_arguments(self, cell: int) -> dict[str, Any]:
        return {"size": {"longest_edge": self.long_side}}


class TileMarkers(Markers, frozen=True):
    """`before` holds the one token that opens each view and closes the picture."""

    other_tags: ClassVar[str] = rf"<row_\d+_col_\d+>|{_OVERVIEW}"

    def in_template(self, kind: Kind) -> str:
        return self.image if kind == "image" else "<video>"

    def spell(self, item: Showing) -> Spelling:
        return Spelling(self.picture(item.shape) * len(item.step_times))

    def picture(self, shape: Shape) -> list[str | int]:
        (fence,), tokens = self.before, shape.tokens // len(shape.views)
        rows, columns = shape.arrangement if len(shape.views) > 1 else (0, 0)
        pieces: list[str | int] = []
        for row in range(1, rows + 1):
            for column in range(1, columns + 1):
                pieces += [fence, f"<row_{row}_col_{column}>", tokens]
            pieces.append("\n\n" if row == rows else "\n")
        return [*pieces, fence, _OVERVIEW, tokens, fence]


class TimedTileMarkers(TileMarkers, frozen=True):
    """SmolVLM2 says in words how many frames a video has, how long it is, and when each frame appears."""

    video_template: ClassVar[str | None] = (
        "<|im_start|>{% for m in messages %}{{ m.role | capitalize }}:{{ ' ' if m.content[0].type != 'image' }}"
        "{% for part in m.content %}{{ part.text if part.type == 'text' else '<' + part.type + '>' }}{% endfor %}"
        "{{ '<end_of_utterance>\n' }}{% endfor %}{{ 'Assistant:' if add_generation_prompt }}"
    )

    def spell(self, item: Showing) -> Spelling:
        if item.kind == "image":
            return Spelling(self.picture(item.shape))
        count, length = in_words(len(item.step_times)), timedelta(seconds=int(item.seconds))
        labels = [f"\nFrame from {int(time // 60):02}:{int(time % 60):02}:" for time in item.step_times]
        labels[0] = (
            f" are provided the following series of {count} frames from a {length} [H:MM:SS] video.\n{labels[0]}"
        )
        picture = self.picture(item.shape)
        return Spelling([piece for label in labels for piece in (label, *picture)], lead="You", trail="\n\n")


class Idefics3(Family):
    title = "SmolVLM, Idefics3"
    profile = Profile(
        name="smolvlm",
        geometry=ScaledTiles(tile=512, long_side=2048),
        video_geometry=ScaledTiles(tile=512, long_side=2048, splits=False),
        merge=4,
        markers=TileMarkers(bos=True, before=("<fake_token_around_image>",)),
        filter="lanczos",
        tokenizer="HuggingFaceTB/SmolVLM-256M-Instruct",
        tokenizer_class="GPT2Tokenizer",
    )
    model_types = ("idefics3",)
    processor_class = "Idefics3Processor"
    image_processor = "Idefics3ImageProcessor"

    def read(self, checkpoint: Checkpoint) -> Config:
        images, patch = checkpoint.images, checkpoint.vision.get("patch_size", self.profile.patch)
        geometry = _tiles_of(images) | {"splits": images.get("do_image_splitting", True)}
        merge = checkpoint.model.get("scale_factor", self.profile.merge)
        if tokens := checkpoint.processor.get("image_seq_len"):
            merge = merge_for(geometry["tile"], patch, tokens)
        frames = _tiles_of(checkpoint.videos if self.video_processor else images)
        return {"patch": patch, "merge": merge, "geometry": geometry, "video_geometry": frames}

    def vision_inputs(
        self, items: Sequence[Visual], patching: Patching, geometry: Config, row_items: Sequence[int] = ()
    ) -> Arguments:
        edges = itertools.pairwise(itertools.accumulate(row_items or [len(items)], initial=0))
        return {"pixel_values": grouped([items[start:stop] for start, stop in edges], patching)}


class SmolVLM2(Idefics3):
    title = "SmolVLM2"
    profile = replace(
        Idefics3.profile,
        name="smolvlm2",
        sampling=Sampling(fps=1, max_frames=64, pick="trimmed"),
        markers=TimedTileMarkers(bos=True, before=("<fake_token_around_image>",)),
        tokenizer="HuggingFaceTB/SmolVLM2-256M-Video-Instruct",
        tokenizer_class=None,
        counts_with_tokenizer=True,
    )
    model_types = ("smolvlm",)
    processor_class = "SmolVLMProcessor"
    image_processor = "SmolVLMImageProcessor"
    video_processor = "SmolVLMVideoProcessor"
    tokenizer_class = FROM_FILE

    def read(self, checkpoint: Checkpoint) -> Config:
        videos = checkpoint.videos
        sampling = videos.get("video_sampling") or {"fps": videos.get("fps"), "max_frames": videos.get("num_frames")}
        chosen = {name: sampling[name] for name in ("fps", "max_frames") if sampling.get(name)}
        return super().read(checkpoint) | {"sampling": chosen}

    def sampling_arguments(self, sampling: Sampling, videos: Config) -> Config:
        # This processor has no other way to ask for a number of frames, or all, than a rate that no video reaches.
        fps = 10**4 if sampling.frames or sampling.fps == "all" else sampling.fps
        cap = sampling.frames or sampling.max_frames or 10**7
        chosen = {"fps": fps, "max_frames": cap, "video_size": videos["size"]}
        return {"fps": fps, "num_frames": cap, "video_sampling": chosen}


def _tiles_of(processor: Config) -> Config:
    tile = sides_of(processor.get("max_image_size")).get("longest_edge", 364)
    return {"tile": tile, "long_side": sides_of(processor.get("size")).get("longest_edge", 4 * 364)}


def _with_long_side(width: int, height: int, side: int, multiple: int = 1) -> tuple[int, int]:
    """Scale a size to a long side. The short one is rounded down, and then up to a multiple."""
    ratio = width / height
    short = int(side / ratio if width >= height else side * ratio)
    short = max(1, short + short % multiple)
    return (side, short) if width >= height else (short, side)
