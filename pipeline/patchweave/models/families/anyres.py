"""LLaVA-NeXT and LLaVA-OneVision: an overview, then the tiles of the canvas that suits the picture best."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, ClassVar

import msgspec
import numpy as np
from msgspec import Meta
from msgspec.structs import replace

from patchweave.errors import UsageError
from patchweave.models import family
from patchweave.models.checkpoint import Checkpoint, Config, given, sides_of
from patchweave.models.families.llava import OneView, class_tokens
from patchweave.models.family import Arguments, Family, of_kind
from patchweave.models.pixels import Visual, count_pictures, grouped
from patchweave.plan.frames import Sampling
from patchweave.plan.geometry import Placement, Rule, Shape, Sizes, View, Whole, tile_views
from patchweave.plan.markers import Markers
from patchweave.plan.profile import Patching, Profile

Canvas = tuple[int, int]  # height, width


class AnyRes(Rule, frozen=True, tag="anyres"):
    """An overview and the best of several tiled canvases. Tokens on the letterboxing are dropped; each row adds one."""

    is_plain: ClassVar[bool] = False

    tile: Whole
    canvases: Annotated[tuple[tuple[Whole, Whole], ...], Meta(min_length=1)]  # height, width
    max_tiles: Whole | None = None  # past this many tiles' worth, the tokens are pooled
    side: int = 0  # tokens along a tile, if not one for each stored patch
    class_tokens: int = 0
    max_area: Whole | None = None  # leaves out larger canvases, but never the smallest

    @property
    def allowed(self) -> list[Canvas]:
        limit = max(self.max_area or math.inf, min(map(math.prod, self.canvases)))
        return [canvas for canvas in self.canvases if math.prod(canvas) <= limit]

    def shape(self, sizes: Sizes) -> Shape:
        width, height, grid = sizes.width, sizes.height, self.tile // sizes.patch
        down, across = canvas = best_canvas(self.allowed, width, height)
        if across / width < down / height:
            scaled = (across, min(math.ceil(height * (across / width)), down))
        else:
            scaled = (min(math.ceil(width * (down / height)), across), down)
        place = Placement(*scaled, -((across - scaled[0]) // 2), -((down - scaled[1]) // 2))
        tiles = tile_views(View(grid, grid, place, pad="black"), across // self.tile, down // self.tile, self.tile)
        rows, columns = self.token_grid(canvas, width, height, sizes.patch)
        tokens = (self.side or grid) ** 2 + self.class_tokens + rows * (columns + 1)
        return Shape(tokens, (View(grid, grid, Placement(self.tile, self.tile)), *tiles))

    def token_grid(self, canvas: Canvas, width: int, height: int, patch: int) -> tuple[int, int]:
        """Return the rows and columns of tokens that the model keeps of a canvas."""
        side = self.side or self.tile // patch
        rows, columns = (side * (length // self.tile) for length in canvas)
        if width * rows > height * columns:
            rows -= (rows - height * columns // width) // 2 * 2
        else:
            columns -= (columns - width * rows // height) // 2 * 2
        if self.max_tiles and (excess := math.sqrt(rows * columns / (self.max_tiles * side**2))) > 1.1:
            rows, columns = int(rows // excess), int(columns // excess)
        return rows, columns

    def sized(self, size: int, cell: int) -> Rule:
        return replace(self, max_area=size**2)

    def smaller(self, cell: int) -> Iterable[Rule]:
        return (replace(self, max_area=area) for area in sorted(set(map(math.prod, self.allowed)), reverse=True)[1:])

    def processor_arguments(self, cell: int) -> dict[str, Any]:
        return {"image_grid_pinpoints": self.allowed}

    def size_for_model(self, item: Visual, patch: int) -> Canvas:
        """Return the entry of `image_sizes`, from which the model works out the canvas again, among all of its own.

        A picture that was given a smaller canvas than that is passed off as one of its scaled size.
        """
        if len(item.views) == 1:
            return item.height, item.width
        first, last = item.views[1].placement, item.views[-1].placement
        canvas = (last.top - first.top + self.tile, last.left - first.left + self.tile)
        wanted = self.token_grid(canvas, item.width, item.height, patch)
        scaled = itertools.product((first.height, first.height - 1), (first.width, first.width - 1))
        for height, width in ((item.height, item.width), *filter(all, scaled)):
            is_chosen = best_canvas(self.canvases, width, height) == canvas
            if is_chosen and self.token_grid(canvas, width, height, patch) == wanted:
                return height, width
        raise UsageError(f"the model cannot be told that a {item.width}x{item.height} picture has fewer tiles")


class LlavaNext(Family):
    title = "LLaVA-NeXT"
    profile = Profile(
        name="llava-next",
        geometry=AnyRes(tile=336, canvases=((336, 672), (672, 336), (672, 672), (1008, 336), (336, 1008))),
        patch=14,
        markers=Markers(bos=True),
        context=32_768,
        filter="bicubic",
        mean=family.CLIP_MEAN,
        std=family.CLIP_STD,
        tokenizer="llava-hf/llava-v1.6-mistral-7b-hf",
    )
    model_types = ("llava_next",)
    processor_class = "LlavaNextProcessor"
    image_processor = "LlavaNextImageProcessor"
    tokenizer_class: ClassVar[str | None] = family.FROM_FILE

    def read(self, checkpoint: Checkpoint) -> Config:
        sides = sides_of(checkpoint.images.get("size") or checkpoint.vision.get("image_size", 336))
        tile = sides.get("height") or sides["shortest_edge"]
        patch = checkpoint.processor.get("patch_size") or checkpoint.vision.get("patch_size", 14)
        geometry = {"tile": tile, "side": tile // patch, "class_tokens": class_tokens(checkpoint)}
        geometry |= given({"canvases": checkpoint.images.get("image_grid_pinpoints")})
        markers = {"image": checkpoint.token("image_token", "<image>")}
        return {"patch": family.dividing_patch(patch, tile), "geometry": geometry, "markers": markers}

    def vision_inputs(
        self, items: Sequence[Visual], patching: Patching, geometry: Config, row_items: Sequence[int] = ()
    ) -> Arguments:
        rule, values = msgspec.convert(geometry, AnyRes), grouped([[item] for item in items], patching)
        if any(item.grid[0] > 1 for item in items):  # a video's frames are pictures, and the model takes these flat too
            values = np.concatenate([own[: count_pictures(i)] for i, own in zip(items, values, strict=True)])
        sizes = [rule.size_for_model(item, patching.patch) for item in items for _ in range(item.grid[0])]
        return {"pixel_values": values, "image_sizes": np.array(sizes)}


class LlavaOnevision(LlavaNext):
    title = "LLaVA-OneVision"
    profile = Profile(
        name="llava-onevision",
        geometry=AnyRes(
            tile=384, side=27, canvases=tuple((384 * i, 384 * j) for i in range(1, 7) for j in range(1, 7)), max_tiles=9
        ),
        video_geometry=OneView(width=384, height=384, tokens=196, closing_tokens=1),
        several_geometry=OneView(width=384, height=384, tokens=730, squares=True),
        sampling=Sampling(pick="stride"),
        markers=Markers(video="<video>"),
        context=32_768,
        filter="bicubic",
        tokenizer="llava-hf/llava-onevision-qwen2-7b-ov-hf",
    )
    model_types = ("llava_onevision",)
    processor_class = "LlavaOnevisionProcessor"
    image_processor = "LlavaOnevisionImageProcessor"
    video_processor = "LlavaOnevisionVideoProcessor"
    tokenizer_class = None

    def read(self, checkpoint: Checkpoint) -> Config:
        fields = super().read(checkpoint)
        tiles = fields["geometry"]
        tiles["max_tiles"] = int(checkpoint.processor.get("vision_aspect_ratio", "anyres_max_9").rpartition("_")[2])
        size = dict.fromkeys(("width", "height"), tiles["tile"])
        return fields | {
            "video_geometry": size | {"tokens": math.ceil(tiles["side"] / 2) ** 2},
            "several_geometry": size | {"tokens": tiles["side"] ** 2 + tiles["class_tokens"] + 1},
            "sampling": family.sampling_of(checkpoint.videos),
            "markers": fields["markers"] | {"video": checkpoint.token("video_token", "<video>")},
        }

    def vision_inputs(
        self, items: Sequence[Visual], patching: Patching, geometry: Config, row_items: Sequence[int] = ()
    ) -> Arguments:
        arguments: Arguments = {}
        if images := of_kind(items, "image"):
            arguments = super().vision_inputs(images, patching, geometry)
            arguments["batch_num_images"] = np.array(_image_groups(images))
        if videos := of_kind(items, "video"):
            values = grouped([[video] for video in videos], patching)
            for video, frames in zip(videos, values, strict=True):
                # The model closes each video after its last slot, so a shorter one's empty slots go first.
                frames[...] = np.roll(frames, len(frames) - video.grid[0], axis=0)
            arguments["pixel_values_videos"] = values
        return arguments

    def stand_ins(self, items: Sequence[Visual], geometry: Config) -> list[int]:
        most = max((video.grid[0] for video in of_kind(items, "video")), default=0)
        frame_tokens = math.ceil(geometry["side"] / 2) ** 2
        return [(most - item.grid[0]) * frame_tokens if item.kind == "video" else 0 for item in items]

    def feature_inputs(self, items: Sequence[Visual], levels: int) -> Arguments:
        images, videos = of_kind(items, "image"), of_kind(items, "video")
        outputs = super().feature_inputs(images, levels) if images else {}
        return outputs | ({"video": family.joined_features(videos)} if videos else {})


def best_canvas(canvases: Sequence[Canvas], width: int, height: int) -> Canvas:
    """Return the smallest of the canvases that keep the most of a picture's pixels."""

    def merit(canvas: Canvas) -> tuple[int, int]:
        scale = min(canvas[1] / width, canvas[0] / height)
        return min(int(width * scale) * int(height * scale), width * height), -canvas[0] * canvas[1]

    return max(canvases, key=merit)


def _image_groups(images: Sequence[Visual]) -> list[int]:
    """Return `batch_num_images`. The model takes a picture to have tiles exactly if it is alone in its group."""
    runs = [(has_tiles, len(list(run))) for has_tiles, run in itertools.groupby(len(i.views) > 1 for i in images)]
    if (False, 1) in runs[:-1]:
        raise UsageError("LLaVA-OneVision cannot take one picture that was cut off from its sample's others")
    return [size for has_tiles, count in runs for size in ([1] * count if has_tiles else [max(2, count)])]
