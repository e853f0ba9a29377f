"""InternVL3: the grid of tiles that is closest in shape, then a thumbnail."""

import math
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, ClassVar

from msgspec import Meta
from msgspec.structs import replace

from patchweave.models import family
from patchweave.models.checkpoint import Checkpoint, Config, given, sides_of
from patchweave.models.family import Arguments, Family
from patchweave.models.pixels import Visual
from patchweave.plan.frames import Sampling
from patchweave.plan.geometry import Fixed, Placement, Rule, Shape, Sizes, View, Whole, tile_views
from patchweave.plan.markers import Markers, Showing, Spelling
from patchweave.plan.profile import Profile
from patchweave.samples import Kind

Tiles = Annotated[int, Meta(gt=0, le=256)]


class RatioTiles(Rule, frozen=True, tag="ratio-tiles"):
    is_plain: ClassVar[bool] = False

    tile: Whole
    max_tiles: Tiles
    min_tiles: Tiles = 1

    def shape(self, sizes: Sizes) -> Shape:
        tile, grid = self.tile, self.tile // sizes.patch
        columns, rows = self._closest_grid(sizes.width, sizes.height)
        views = tile_views(View(grid, grid, Placement(columns * tile, rows * tile)), columns, rows, tile)
        views += (View(grid, grid, Placement(tile, tile)),) * (len(views) > 1)
        return Shape((tile // sizes.cell) ** 2 * len(views), views)

    def sized(self, size: int, cell: int) -> Rule:
        tiles = min(256, max(1, size**2 // self.tile**2))
        return replace(self, max_tiles=tiles, min_tiles=min(tiles, self.min_tiles))

    def smaller(self, cell: int) -> Iterable[Rule]:
        return (replace(self, max_tiles=tiles, min_tiles=1) for tiles in range(self.max_tiles - 1, 0, -1))

    def processor_arguments(self, cell: int) -> dict[str, Any]:
        return {"max_patches": self.max_tiles, "min_patches": self.min_tiles}

    def _closest_grid(self, width: int, height: int) -> tuple[int, int]:
        best, best_gap = (1, 1), math.inf
        for tiles in range(self.min_tiles, self.max_tiles + 1):
            for columns in (c for c in range(1, tiles + 1) if tiles % c == 0):
                gap = abs(width / height - columns / (tiles // columns))
                if gap < best_gap or (gap == best_gap and width * height > 0.5 * self.tile**2 * tiles):
                    best, best_gap = (columns, tiles // columns), gap
        return best


class NumberedFrames(Markers, frozen=True):
    """Each frame of a video is a picture on a line of its own, after its number."""

    video_tag: str = "<video>"

    def in_template(self, kind: Kind) -> str:
        return self.image if kind == "image" else self.video_tag

    def spell(self, item: Showing) -> Spelling:
        picture: list[str | int] = [*self.before, item.shape.tokens, *self.after]
        if item.kind == "image":
            return Spelling(picture)
        labels = ["1: ", *(f"\nFrame{number}: " for number in range(2, len(item.step_times) + 1))]
        return Spelling([piece for label in labels for piece in (label, *picture)], lead="Frame")


class InternVL(Family):
    title = "InternVL3"
    profile = Profile(
        name="internvl3",
        geometry=RatioTiles(tile=448, max_tiles=12),
        video_geometry=Fixed(width=448, height=448, resizable=False),
        patch=14,
        merge=2,
        sampling=Sampling(pick="centred"),
        markers=NumberedFrames(before=("<img>",), after=("</img>",), image="<IMG_CONTEXT>"),
        context=32_768,
        filter="bicubic",
        mean=(0.485, 0.456, 0.406),
        std=(0.229, 0.224, 0.225),
        tokenizer="OpenGVLab/InternVL3-8B-hf",
    )
    model_types = ("internvl",)
    processor_class = "InternVLProcessor"
    image_processor = "GotOcr2ImageProcessor"
    video_processor = "InternVLVideoProcessor"

    def read(self, checkpoint: Checkpoint) -> Config:
        images, token = checkpoint.images, checkpoint.token
        tile = sides_of(images.get("size")).get("height", 448)
        patch = checkpoint.vision.get("patch_size", 14)
        patch = patch[0] if isinstance(patch, list) else patch
        counts = given({"max_tiles": images.get("max_patches"), "min_tiles": images.get("min_patches")})
        return {
            "patch": patch,
            "merge": family.merge_for(tile, patch, checkpoint.processor.get("image_seq_length", 256)),
            "geometry": {"tile": tile} | counts,
            "video_geometry": {"width": tile, "height": tile},
            "sampling": family.sampling_of(checkpoint.videos),
            "markers": {
                "before": [token("start_image_token", "<img>")],
                "after": [token("end_image_token", "</img>")],
                "image": token("context_image_token", "<IMG_CONTEXT>"),
                "video_tag": token("video_token", "<video>"),
            },
        }

    def feature_inputs(self, items: Sequence[Visual], levels: int) -> Arguments:
        return {"image": family.joined_features(items)}
